// A view is all that the reader has chosen, as strings. The address holds it, and the history its scroll position.

const NO_EPISODE = { episode: "", branch: "", beside: "", beside_branch: "" };
const NO_VIEW = { ...NO_FILTERS, ...NO_EPISODE };
// A notebook's frame has no address, and its history is the notebook's.
const hasAddress = location.protocol !== "about:";

function addressOf(view) {
  const given = Object.keys(NO_VIEW).filter((name) => view[name]);
  return `#${new URLSearchParams(given.map((name) => [name, view[name]]))}`.replaceAll("%2F", "/");
}

function writeAddress(view, asNewEntry) {
  if (!hasAddress) return;
  const write = asNewEntry && addressOf(view) !== location.hash ? "pushState" : "replaceState";
  history[write]({ scroll: main.scrollTop }, "", addressOf(view));
}

function rememberScroll() {
  if (hasAddress && history.state?.scroll !== main.scrollTop) history.replaceState({ scroll: main.scrollTop }, "");
}

// The view that the address names, and a notice for each part of it that this page cannot show.
function readAddress() {
  const view = { ...NO_VIEW };
  const notices = [];
  const refuse = (name, ...advice) => {
    notices.push([spelled(`The address asks for ${name} ${view[name]}, which this page does not have. `), advice]);
    view[name] = "";
  };
  if (location.hash.length <= 1) view.role = run.role ?? "";
  for (const [name, value] of new URLSearchParams(location.hash.slice(1))) {
    if (Object.hasOwn(view, name)) view[name] = value;
    else notices.push([spelled(`The address has an unknown part, ${name}.`)]);
  }
  for (const name of FILTERS) if (!isOffered(view, name)) refuse(name);
  for (const [name, branch] of [["episode", "branch"], ["beside", "beside_branch"]]) {
    const episode = episodesById.get(view[name]);
    const fits = name === "episode" || (view.episode !== view.beside && sameProblemById(view.episode).includes(episode));
    if (episode && fits) {
      if (!pathOf(episode.nodes, view[branch])) refuse(branch);
      continue;
    }
    if (view[name]) refuse(name, !episode && commandForEpisode(view[name]));
    view[branch] = "";
  }
  return { view, notices };
}

function commandForEpisode(id) {
  const [, source, step, episode] = id.match(/^(.+)\/(\d+)\/(\d+)$/) ?? [];
  const recorded = run.totals.some((row) => row.source === source && row.step === +step);
  return recorded && ["For that episode:", command({ source: [source], step: [step], episode: [episode] })];
}
