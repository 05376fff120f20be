// Starts the page, and binds its keys and buttons to the actions.

const THEME = "marl-llm theme";
const listIsShown = () => document.querySelector("nav").offsetParent !== null;

function showList(wanted) {
  document.body.dataset.list = wanted ? "shown" : "hidden";
  markCurrentRow(openEpisode());
}

function startSearch() {
  if (!listIsShown()) showList(true);
  byId("search").focus();
  byId("search").select();
}

function clearFilters() {
  refilter(NO_FILTERS);
  main.focus({ preventScroll: true });
}

function switchTheme() {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
  withStorage((storage) => storage.setItem(THEME, style.colorScheme));
}

// A notebook's frame may not store anything.
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function keysFor({ target, shiftKey }) {
  const anywhere = { PageDown: () => scrollPages(1), PageUp: () => scrollPages(-1) };
  if (target.matches("input, select")) {
    const enter = target.id === "search" && { Enter: () => moveToMatch(shiftKey ? -1 : 1) };
    return { ...anywhere, ...enter, Escape: keepReadersPlace };
  }
  const letters = {
    j: () => move(1),
    k: () => move(-1),
    n: () => moveToMatch(1),
    N: () => moveToMatch(-1),
    c: compareEnds,
    x: clearFilters,
    "/": startSearch,
  };
  return { ...anywhere, ...letters, ...(byId("list").contains(target) && { ArrowDown: letters.j, ArrowUp: letters.k }) };
}

function onKeyDown(event) {
  const action = !(event.ctrlKey || event.metaKey || event.altKey || event.isComposing) && keysFor(event)[event.key];
  keyIsHeld = event.repeat;
  if (!action) return;
  event.preventDefault();
  action();
}

function onKeyUp() {
  if (keyIsHeld) writeAddress(shown.view, false);
  keyIsHeld = false;
}

byId("name").textContent = spelled(run.name);
byId("about").textContent = spelled(run.about.join(" · "));
byId("filters").addEventListener("input", ({ target }) => refilter({ [target.id]: target.value }));
byId("clear").addEventListener("click", clearFilters);
byId("toggle").addEventListener("click", () => showList(!listIsShown()));
byId("theme").addEventListener("click", switchTheme);
document.addEventListener("keydown", onKeyDown);
document.addEventListener("keyup", onKeyUp);
addEventListener("blur", onKeyUp);
addEventListener("popstate", followAddress);
addEventListener("beforeunload", rememberScroll);
let scrollTimer;
main.addEventListener("scroll", () => {
  clearTimeout(scrollTimer);
  scrollTimer = setTimeout(rememberScroll, 200);
});
main.addEventListener("focusin", ({ target }) => requestAnimationFrame(() => uncover(target)));
document.documentElement.style.colorScheme = withStorage((storage) => storage.getItem(THEME)) ?? "";
followAddress();
if (hasAddress) main.focus({ preventScroll: true });
