// Scrolling within the page. Unlike scrollIntoView, it leaves a notebook around the page where it is.

const main = document.querySelector("main");
const MARGIN = 12;

// The part of `main` that the title of the element's episode does not cover.
function readingArea(element) {
  const { top, bottom } = main.getBoundingClientRect();
  const title = element.closest("article")?.querySelector("h2");
  return { top: top + (title && !title.contains(element) ? title.offsetHeight : 0), bottom };
}

function inView(element, area = readingArea(element)) {
  const { top, bottom } = element.getBoundingClientRect();
  return top >= area.top && bottom <= area.bottom;
}

// Brings an element of an episode into view, also within a long prompt or reply.
function reveal(element) {
  for (let box = element.parentElement; main.contains(box); box = box.parentElement) {
    const area = box === main ? readingArea(element) : box.getBoundingClientRect();
    if (inView(element, area)) continue;
    const { top, height } = element.getBoundingClientRect();
    box.scrollTop += top - area.top - Math.max(MARGIN, (area.bottom - area.top - height) / 2);
  }
}

// Makes room for this position if need be, so that a shorter branch does not move what is being read.
function scrollMainTo(scroll) {
  const panes = byId("panes");
  panes.style.minHeight = scroll ? `${scroll + main.clientHeight - panes.offsetTop}px` : "";
  main.scrollTop = scroll;
}

function scrollPages(pages) {
  const { top, bottom } = readingArea(main.querySelector("article") ?? main);
  main.scrollTop += pages * (bottom - top) * 0.9;
  if (!document.activeElement.matches("input, select")) keepPlace();
}

// Tab and the arrow keys go on from the element that has the focus, so that must be one in view.
function keepPlace(element) {
  const isAhead = (each) => each.getBoundingClientRect().top >= readingArea(each).top;
  const parts = [...main.querySelectorAll("article h3, .reply, .ending")];
  const place = element?.closest(".reply") ?? element?.closest(".decision")?.querySelector("h3") ?? (main.scrollTop && parts.find(isAhead));
  (place || main).focus({ preventScroll: true });
}

// The browser brings a focused element into `main`, but knows nothing of the title that covers its top.
function uncover(element) {
  const hidden = readingArea(element).top - element.getBoundingClientRect().top;
  if (hidden > 0 && element.closest("article") && element.matches(":focus-visible")) main.scrollTop -= hidden + MARGIN;
}
