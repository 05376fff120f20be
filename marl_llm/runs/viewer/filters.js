// The filters: what each offers, and which episodes pass.

const NO_FILTERS = { source: "", step: "", outcome: "", role: "", search: "", within: "" };
const FILTERS = Object.keys(NO_FILTERS);

// Sources, steps and outcomes are those of the run, whether or not the page holds an episode of them.
function optionsOf({ source }) {
  const plain = (values) => [["", "all"], ...distinct(values).map((value) => [String(value), String(value)])];
  const stepped = run.totals.filter((row) => !isTest(row) && (!source || row.source === source));
  return {
    source: plain(run.totals.map((row) => row.source)),
    step: plain(stepped.map((row) => row.step).sort((a, b) => a - b)),
    outcome: plain(run.reports_success ? run.outcomes : run.outcomes.filter((name) => name !== "failure")),
    role: plain(roles),
    within: [
      ["", "prompts, replies and seeds"],
      ["prompts", "prompts"],
      ["replies", "replies"],
      ...roles.map((role) => [`replies/${role}`, `replies of ${role}`]),
    ],
  };
}

const isOffered = (filters, name) => name === "search" || optionsOf(filters)[name].some(([value]) => value === filters[name]);
const isAt = ({ source, step }, row) => (!source || row.source === source) && (!step || (row.step === +step && !isTest(row)));
const hasOutcome = ({ outcome }, episode) => !outcome || outcome in episode.outcomes;

function passing(filters) {
  const query = queryOf(filters);
  return run.episodes.filter((episode) => isAt(filters, episode) && hasOutcome(filters, episode) && (!query || isFound(query, episode)));
}

function drawFilters(filters) {
  for (const [name, options] of Object.entries(optionsOf(filters))) {
    if (String([...byId(name).options].map(({ value }) => value)) === String(options.map(([value]) => value))) continue;
    filled(emptied(byId(name)), {}, options.map(([value, label]) => el("option", { value }, spelled(label))));
  }
  for (const name of FILTERS) if (byId(name).value !== filters[name]) byId(name).value = filters[name];
  byId("clear").disabled = FILTERS.every((name) => !filters[name]);
}
