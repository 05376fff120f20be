// The list of episodes, and the buttons for the other plays of a problem.

function drawList(episodes, choose) {
  const row = (episode) =>
    el(
      "button",
      { type: "button", "data-id": idOf(episode), click: () => choose(episode) },
      el("span", {}, titleOf(episode), el("span", { class: "faint" }, ` #${episode.episode}`)),
      outcomeBadge(episode),
    );
  filled(emptied(byId("list")), {}, episodes.map(row));
}

function markCurrentRow(episode) {
  const list = byId("list");
  const focused = list.contains(document.activeElement);
  for (const row of list.children) {
    const current = row.dataset.id === idOf(episode);
    row.setAttribute("aria-current", current);
    row.tabIndex = current ? 0 : -1;
  }
  const row = list.querySelector('[aria-current="true"]');
  if (!row) return;
  list.scrollTop = Math.min(row.offsetTop, Math.max(list.scrollTop, row.offsetTop + row.offsetHeight - list.clientHeight));
  if (focused) row.focus({ preventScroll: true });
}

function drawRepeats(open, beside, compare) {
  const repeats = open ? sameProblem(open) : [];
  const focused = [...byId("repeats").children].indexOf(document.activeElement);
  const buttons = repeats.map((other) =>
    el(
      "button",
      { type: "button", "aria-pressed": other === open || other === beside, disabled: other === open ? "" : null, click: () => compare(other) },
      other.source === "validation" ? `step ${other.step}` : titleOf(other),
      repeats.some((each) => each !== other && titleOf(each) === titleOf(other)) && ` #${other.episode}`,
      " ",
      outcomeBadge(other, true),
    ),
  );
  filled(emptied(byId("repeats")), {}, repeats.length > 1 ? [el("span", {}, "Compare this problem at"), buttons] : []);
  byId("repeats").children[focused]?.focus({ preventScroll: true });
}
