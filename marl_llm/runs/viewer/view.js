// Draws a view. What the last view had already drawn stays, with its focus and scroll positions.

const shown = { view: null, listed: [], whenEmpty: [], panes: new Map(), matches: [], match: null };

const openEpisode = () => episodesById.get(shown.view.episode);
const besideEpisode = () => episodesById.get(shown.view.beside);
const openPane = () => shown.panes.get(openEpisode());

function drawView(view, listed) {
  const before = shown.view;
  const changed = (names) => !before || names.some((name) => before[name] !== view[name]);
  shown.view = view;
  if (changed(FILTERS)) {
    shown.listed = listed ?? passing(view);
    shown.whenEmpty = drawTotals(view, shown.listed);
    drawFilters(view);
    drawList(shown.listed, choose);
  }
  const [open, beside] = [openEpisode(), besideEpisode()];
  markCurrentRow(open);
  drawRepeats(open, beside, compare);
  drawNotices([]);
  document.body.classList.toggle("comparing", Boolean(beside));
  document.title = `${spelled(run.name)}: ${open ? `${titleOf(open)} #${open.episode}` : "episodes"}`;

  const episodes = open ? sameProblem(open).filter((episode) => episode === open || episode === beside) : [];
  const paneOf = (episode) => (!changed(["role"]) && shown.panes.get(episode)) || episodePane(episode, view.role, follow);
  shown.panes = new Map(episodes.map((episode) => [episode, paneOf(episode)]));
  const elements = [...shown.panes.values()].map(({ element }) => element);
  keepOnly(byId("panes"), open ? elements : [el("p", { class: "faint" }, shown.whenEmpty)]);

  const query = queryOf(view);
  // Those of the open episode come first, and then those of the one beside it.
  const found = query ? [open, beside].filter(Boolean).flatMap((episode) => matchesIn(query, episode)) : [];
  Object.assign(shown, { matches: found.map((match, number) => ({ ...match, number })), match: null });
  for (const [episode, pane] of shown.panes) {
    pane.draw(completed(episode.nodes, pathOf(episode.nodes, episode === open ? view.branch : view.beside_branch), view.outcome));
    markMatches(pane.element, shown.matches.filter((match) => match.episode === episode));
  }
  drawMatchCount();
}

function drawNotices(notices) {
  filled(emptied(byId("notices")), {}, notices.map((notice) => el("p", {}, notice)));
}

function drawMatchCount() {
  const { matches, match } = shown;
  const count = match ? `Match ${match.number + 1} of ${matches.length}` : `Matches: ${matches.length}`;
  byId("matches").textContent = matches.length ? `${count} in ${besideEpisode() ? "both plays" : "this episode"}. Enter: next` : "";
}

const marksOf = ({ number }) => [...main.querySelectorAll(`mark[data-match="${number}"]`)];

// Makes a match the current one, on its branch.
function showMatch(match) {
  if (!marksOf(match).length) {
    const { nodes } = match.episode;
    const key = match.episode === openEpisode() ? "branch" : "beside_branch";
    drawView({ ...shown.view, [key]: branchOf(nodes, [...pathTo(nodes, match.node), ...(match.reply ? [match.reply] : [])]) });
  }
  for (const mark of main.querySelectorAll("mark.current")) mark.classList.remove("current");
  for (const mark of marksOf(match)) mark.classList.add("current");
  shown.match = match;
  drawMatchCount();
  reveal(marksOf(match)[0]);
}

// The first match from the reader's place on, or else the first on this branch, or else on any.
function showNearestMatch() {
  if (!shown.matches.length) return;
  const marks = [...openPane().element.querySelectorAll("mark")];
  const isAhead = (mark) => mark.closest("[data-passage]").getBoundingClientRect().bottom > readingArea(mark).top;
  showMatch(shown.matches[(marks.find(isAhead) ?? marks[0])?.dataset.match ?? 0]);
}
