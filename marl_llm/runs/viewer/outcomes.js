// Outcomes as badges and marks. `counts` gives the number of trajectories with each outcome.

const MOODS = { success: "good", failure: "bad", "not scored": "mixed" };
const SIGNS = run.reports_success ? { success: "✓", failure: "✗" } : {};

// A score comes before any outcome. The short form has a sign where there is one.
function outcomeBadge({ outcomes: counts, score }, short = false) {
  if (score) return el("span", { class: short ? "" : "badge outcome" }, spelled(score));
  const names = Object.keys(counts);
  const total = sum(Object.values(counts));
  const mood = names.length === 1 ? (MOODS[names[0]] ?? "") : names.some((name) => MOODS[name]) ? "mixed" : "";
  let text = names.map((name) => `${counts[name]}× ${name}`).join(", ");
  if (total === 1) text = SIGNS[names[0]] ? SIGNS[names[0]] + (short ? "" : ` ${names[0]}`) : names[0];
  else if (names.every((name) => SIGNS[name])) text = `${counts.success ?? 0} of ${total}${short ? "" : " succeed"}`;
  return el("span", { class: short ? mood : `badge outcome ${mood}` }, spelled(text));
}
