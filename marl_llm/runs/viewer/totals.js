// What the run holds for the present filters, beside what the page holds, and the command for the rest.

const LARGE_PAGE = 200; // megabytes
const OUTCOME_FLAGS = { success: "--succeeded", failure: "--failed", "not scored": "--failed" };

const counted = (number) => number.toLocaleString("en");
const episodesCounted = (number) => `${counted(number)} matching episode${number === 1 ? "" : "s"}`;
const quoted = (word) => (/^[\w@%+:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const flagsOf = (scope) => Object.entries(scope).flatMap(([name, values]) => values.flatMap((value) => [`--${name}`, value]));

function command(scope, ...flags) {
  const words = ["marl-llm", "show", run.path, ...flagsOf(scope), ...flags.filter(Boolean), "--html", "more.html"];
  return el("code", {}, words.map((word, index) => [index > 0 && " ", el("span", {}, spelled(quoted(word)))]));
}

// A percentage that rounding never takes to 0 or 100.
function share(part, whole) {
  const percent = Math.round((100 * part) / whole);
  return percent === 0 && part > 0 ? "<1%" : percent === 100 && part < whole ? ">99%" : `${percent}%`;
}

function outcomeTable(rows, held, wanted) {
  const inRun = (name) => sum(rows.map((row) => row.trajectories[name] ?? 0));
  const own = (name) => sum(rows.map((row) => row.own_plays[name] ?? 0));
  // As in the run's metrics, a rate is of the policy's own plays, and leaves out what was not scored.
  const scored = sum(run.outcomes.map(own)) - own("not scored");
  const areOwn = run.outcomes.every((name) => inRun(name) === own(name));
  const lines = run.outcomes.map((name) =>
    el(
      "tr",
      { class: classes({ wanted: name === wanted }) },
      el("th", { scope: "row", class: MOODS[name] }, spelled(name)),
      el("td", {}, counted(inRun(name))),
      el("td", {}, name !== "not scored" && scored > 0 && share(own(name), scored)),
      el("td", {}, counted(sum(held.map((episode) => episode.outcomes[name] ?? 0)))),
    ),
  );
  const unit = sum(run.outcomes.map(inRun)) === sum(rows.map((row) => row.episodes)) ? "episodes" : "trajectories";
  const headings = areOwn
    ? [el("th", { colspan: 2 }, "in the run")]
    : [
        el("th", { title: "Trajectories that training selected, branched or hinted" }, "trained on"),
        el("th", { title: "The policy's own plays, with no choice among replies and no hint" }, "own play"),
      ];
  return el("table", {}, el("tr", {}, el("th", {}, unit), headings, el("th", {}, "page")), lines);
}

function meanScore(rows) {
  const count = sum(rows.map((row) => row.scores));
  const mean = sum(rows.map((row) => row.score_sum)) / count;
  const plays = ` over ${counted(count)} of the policy's own plays`;
  return Boolean(run.measure && count) && el("p", { id: "score" }, el("b", {}, spelled(`${run.measure} ${mean.toFixed(3)}`)), plays);
}

// The command for a page with every episode of these filters, as far as flags can say them.
function commandForAll(filters, rows, listed) {
  const scope = { ...run.scope };
  for (const name of ["source", "step"]) if (filters[name]) scope[name] = [filters[name]];
  const flag = OUTCOME_FLAGS[filters.outcome];
  const flagged = (row) => sum(run.outcomes.map((name) => (OUTCOME_FLAGS[name] === flag && row.episodes_with[name]) || 0));
  const most = sum(rows.map((row) => (flag ? Math.min(row.episodes, flagged(row)) : row.episodes)));
  const bounds = ["--limit", String(most), "--megabytes", "inf"];
  const seed = queryOf(filters)?.seed;
  if (seed && (!listed.length || listed.some((episode) => episode.seed === seed))) {
    return ["For every play of this seed:", command({ ...scope, seed: [seed] }, flag, ...bounds)];
  }
  const megabytes = Math.ceil((most * run.episode_bytes) / 1e6);
  const size = megabytes ? ` (about ${counted(megabytes)} MB${megabytes > LARGE_PAGE ? ", so choose a step first" : ""})` : "";
  return [`For a page with them all${size}:`, command(scope, flag, ...bounds)];
}

// Returns what to say where the list is empty.
function drawTotals(filters, listed) {
  const rows = run.totals.filter((row) => isAt(filters, row));
  const held = run.episodes.filter((episode) => isAt(filters, episode));
  const inRun = sum(rows.map((row) => (filters.outcome ? (row.episodes_with[filters.outcome] ?? 0) : row.episodes)));
  const onPage = held.filter((episode) => hasOutcome(filters, episode)).length;
  const found = queryOf(filters) ? ` The search finds ${counted(listed.length)} on this page.` : "";
  const made = [...flagsOf(run.scope), ...(run.success == null ? [] : [run.success ? "--succeeded" : "--failed"])];
  byId("count").textContent = `This page has ${counted(onPage)} of the run's ${episodesCounted(inRun)}.${found}`;
  byId("scope").textContent = made.length ? spelled(`Made with ${made.join(" ")}`) : "";
  filled(emptied(byId("totals")), {}, [meanScore(rows), rows.length > 0 && run.reports_success && outcomeTable(rows, held, filters.outcome)]);
  filled(emptied(byId("rest")), {}, onPage < inRun ? commandForAll(filters, rows, listed) : []);
  if (onPage === inRun) return ["No episode matches."];
  const missing = onPage
    ? `No episode on this page matches. The search did not cover the run's other ${counted(inRun - onPage)}. `
    : `The run has ${episodesCounted(inRun)}, and this page has none. `;
  return [missing, commandForAll(filters, rows, listed)];
}
