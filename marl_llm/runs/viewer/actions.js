// What the reader can do. Each action draws a new view, and puts it in the address.

// Where the reader was before filtering, and where the filters then left the page.
let filtering = null;
let keyIsHeld = false;

const place = () => `${addressOf(shown.view)} ${main.scrollTop}`;

// A held key writes nothing until it is let go, since browsers refuse many writes in a row.
function navigate(draw, asNewEntry = true) {
  if (!keyIsHeld) rememberScroll();
  draw();
  if (!keyIsHeld) writeAddress(shown.view, asNewEntry);
}

// A comparison stays on, with the same step, as one goes from problem to problem.
function withEpisode(view, episode) {
  const beside = episodesById.get(view.beside);
  const others = episode && beside ? sameProblem(episode).filter((other) => other !== episode) : [];
  const next = others.find((other) => titleOf(other) === titleOf(beside));
  return { ...view, ...NO_EPISODE, episode: idOf(episode), beside: idOf(next) };
}

const keepReadersPlace = () => keepPlace(main.querySelector("mark.current"));

function drawFromTop(episode) {
  drawView(withEpisode(shown.view, episode));
  scrollMainTo(0);
}

function choose(episode) {
  navigate(() => {
    drawFromTop(episode);
    showNearestMatch();
    if (!byId("list").contains(document.activeElement)) keepReadersPlace();
  });
}

function move(by) {
  const next = shown.listed[shown.listed.indexOf(openEpisode()) + by];
  if (next) choose(next);
}

// Reads the branch that ends in `path`. Its last reply stays where it is, unless it is `elsewhere` than the click.
function follow(episode, path, elsewhere) {
  navigate(() => {
    const scroll = main.scrollTop;
    drawView({ ...shown.view, [episode === openEpisode() ? "branch" : "beside_branch"]: branchOf(episode.nodes, path) });
    scrollMainTo(scroll);
    const card = shown.panes.get(episode).cardAt(path.length - 1);
    (card.querySelector("button.head") ?? card).focus({ preventScroll: true });
    if (elsewhere) reveal(card);
  });
}

function compare(other) {
  navigate(() => {
    delete document.body.dataset.list;
    drawView({ ...shown.view, beside: other === besideEpisode() ? "" : idOf(other), beside_branch: "" });
  });
}

function compareEnds() {
  const open = openEpisode();
  const repeats = sameProblemById(shown.view.episode);
  if (repeats.length > 1) return compare(besideEpisode() ?? (open === repeats[0] ? repeats.at(-1) : repeats[0]));
  drawNotices([open ? whyAlone(open) : ["No episode is open, so there is nothing to compare."]]);
  scrollMainTo(0);
}

function whyAlone({ source, seed }) {
  const lacking = "This page has no other play of this problem to compare with.";
  if (source === "train") return [`${lacking} Training seldom repeats a problem; every validation does.`];
  return [`${lacking} For all that the run has:`, command({ seed: [seed] })];
}

// On a narrow page the plays stand one below the other.
function goToOtherPlay(pane) {
  const other = [...shown.panes.values()].find(({ element }) => element !== pane).element;
  main.scrollTop += other.getBoundingClientRect().top - main.getBoundingClientRect().top;
  keepPlace();
}

// Until the reader moves, every change starts from the same place, so that undoing a filter leads back to it.
function refilter(changes) {
  const unmoved = filtering?.left === place();
  const start = unmoved ? filtering.start : { view: shown.view, scroll: main.scrollTop };
  const typing = Object.keys(changes).join() === "search";
  const filters = { ...Object.fromEntries(FILTERS.map((name) => [name, shown.view[name]])), ...changes };
  if (!isOffered(filters, "step")) filters.step = "";
  const listed = passing(filters);
  const episode = episodesById.get(start.view.episode);
  const stays = listed.includes(episode);
  const onward = new Set(typing ? run.episodes.slice(run.episodes.indexOf(episode) + 1) : []);
  const view = { ...(stays ? start.view : withEpisode(start.view, listed.find((each) => onward.has(each)) ?? listed[0])), ...filters };
  if (view.outcome && view.outcome !== start.view.outcome) Object.assign(view, { branch: "", beside_branch: "" });
  const draw = () => {
    drawView(view, listed);
    scrollMainTo(stays && view.role === start.view.role ? start.scroll : 0);
    showNearestMatch();
  };
  navigate(draw, !(typing && unmoved && filtering.typing));
  filtering = { start, typing, left: place() };
}

// After an episode's last match comes the next episode's first.
function moveToMatch(by) {
  if (!queryOf(shown.view) || !shown.listed.length) return;
  const fromEnd = () => shown.matches.at(by > 0 ? 0 : -1);
  navigate(() => {
    const next = shown.match ? shown.matches[shown.match.number + by] : fromEnd();
    if (!next) drawFromTop(shown.listed.at((shown.listed.indexOf(openEpisode()) + by) % shown.listed.length));
    showMatch(next ?? fromEnd());
    if (document.activeElement !== byId("search")) keepReadersPlace();
  }, false);
}

// At the start, after Back or Forward, and when the address is edited.
function followAddress() {
  const { view, notices } = readAddress();
  const scroll = hasAddress ? history.state?.scroll : null;
  const listed = passing(view);
  if (view.episode && !listed.includes(episodesById.get(view.episode))) {
    notices.push([spelled(`The address asks for episode ${view.episode}, which its filters leave out.`)]);
    view.episode = "";
  }
  drawView(view.episode ? view : { ...view, ...NO_EPISODE, episode: idOf(listed[0]) }, listed);
  drawNotices(notices);
  scrollMainTo(scroll ?? 0);
  if (scroll == null && !notices.length) {
    if (view.branch) reveal(openPane().cardAt(view.branch.split(".").length - 1));
    else showNearestMatch();
  }
  writeAddress(shown.view, false);
}
