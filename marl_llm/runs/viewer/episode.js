// One episode: its map, and one path through it with all the candidates along the way.

const rounded = (value) => (typeof value === "number" ? String(+value.toPrecision(3)) : value);
const fact = (label, value, kind = "") =>
  value != null && el("span", { class: `fact ${kind}` }, `${label} `, el("b", {}, rounded(value)));
const tag = (text, kind = "") => el("span", { class: `badge ${kind}` }, text);

const piece = ({ source, text }) =>
  source === "sampled" ? verbatim(text, "") : el("div", { class: "given" }, tag(`${source}, not sampled`), verbatim(text, ""));

function figure(digest) {
  const [label, url] = [`[picture ${digest.slice(0, 16)}]`, run.pictures[digest]];
  return el("figure", {}, url ? el("img", { src: url, alt: label }) : tag("file lost", "bad"), el("figcaption", { class: "faint" }, label));
}

function taskLine({ kind, agent, executor, state, asked, output }) {
  const mood = { completed: "good", error: "bad", canceled: "mixed" }[state] ?? "";
  const summary = [spelled(`${agent} ${kind === "call" ? "calls" : "delegates to"} ${executor} `), tag(spelled(state), mood)];
  return el("details", {}, el("summary", {}, summary), [asked, output].filter(Boolean).map((text) => verbatim(text, "given")));
}

// The parts of a reply's card, from top to bottom. A reply holds its row's columns, so showing a new
// column takes one more function here.
const REPLY_PARTS = [
  ({ reply, spans }) => {
    if (!reply) return el("div", { class: "said faint" }, "empty reply");
    const kind = reply.length > 200 ? "said long" : "said";
    return spans ? el("div", { class: kind }, spans.filter((span) => span.text).map(piece)) : verbatim(reply, kind);
  },
  ({ tasks }) => tasks.length > 0 && el("div", { class: "tasks" }, tasks.map(taskLine)),
  (reply, node) =>
    el(
      "div",
      { class: "facts" },
      fact("team", reply.team_reward),
      fact("local", reply.local_reward),
      fact("advantage", reply.advantage, signOf(reply.advantage)),
      reply.team_reward == null && !node.lookahead && tag("not scored", "bad"),
    ),
];

function replyCard(node, reply, number, follow) {
  const alone = node.replies.length === 1;
  const head = [
    el("span", {}, alone ? "Reply" : `Reply ${number}`),
    reply.chosen && !alone && node.replies.some((other) => !other.chosen) && tag("taken", "taken"),
    reply.stop_reason === "length" && tag("cut off"),
  ];
  const click = ({ target, currentTarget }) => {
    const selecting = !getSelection().isCollapsed && currentTarget.contains(getSelection().anchorNode);
    if (target.closest("button") || !(selecting || target.closest("summary"))) follow();
  };
  return el(
    "div",
    { class: classes({ reply: true, candidate: !alone, chosen: reply.chosen }), tabindex: -1, click: alone ? null : click },
    alone ? el("div", { class: "head" }, head) : el("button", { class: "head", type: "button", title: "Read this branch" }, head),
    REPLY_PARTS.map((part) => part(reply, node)),
  );
}

// `follow(episode, path, elsewhere)` is called when the reader picks a reply, by its card or elsewhere.
function episodePane(episode, role, follow) {
  const { nodes } = episode;
  const agents = distinct(nodes.map((node) => node.agent));
  const board = (text) => text != null && drawBoard(text, nodes[0].board);
  const subtitle = el("small", { class: "faint", "data-passage": "title" }, subtitleOf(episode));
  const toOther = el("button", { class: "other", type: "button", click: () => goToOtherPlay(element) }, "Other play");
  const heading = el("h2", {}, titleOf(episode), outcomeBadge(episode), subtitle, toOther);
  const element = el("article", { "aria-label": titleOf(episode) });
  const sections = new Map(); // by node
  let path = [];

  // `drawnAt` is the decision above that shows this one's board, if any.
  function decision(node, before, drawnAt) {
    const index = nodes.indexOf(node);
    const cards = node.replies.map((reply, number) => {
      const card = replyCard(node, reply, number, () => follow(episode, [...before, reply], false));
      filled(card.querySelector(".said"), { "data-passage": `${index}.${number}` }, []);
      return card;
    });
    const kind = `decision agent-${agents.indexOf(node.agent) % 4}${node.lookahead ? " lookahead" : ""}`;
    const prompt = filled(verbatim(node.prompt, "prompt"), { "data-passage": index }, []);
    return el(
      "section",
      { class: kind, "data-depth": before.length },
      el(
        "h3",
        { tabindex: -1 },
        el("span", { class: "faint" }, `Turn ${node.turn}`),
        el("span", { class: "agent" }, spelled(node.agent)),
        node.role !== node.agent && tag(spelled(`role ${node.role}`)),
        node.policy !== node.role && tag(spelled(`policy ${node.policy}`)),
        node.lookahead && tag("lookahead, not trained"),
        drawnAt && tag(drawnAt.turn === node.turn ? "board unchanged" : `board unchanged since turn ${drawnAt.turn}`, "unchanged faint"),
      ),
      node.pictures && el("div", { class: "pictures" }, node.pictures.map(figure)),
      el("div", { class: "asked" }, !drawnAt && board(node.board), prompt),
      el("div", { class: "replies" }, cards),
    );
  }

  function decisions() {
    let drawnAt = null;
    return path.flatMap((reply, depth) => {
      const node = nodeAt(nodes, path, depth);
      if (role && node.role !== role) return [];
      const unchanged = node.board != null && node.board === drawnAt?.board;
      if (!sections.has(node)) sections.set(node, decision(node, path.slice(0, depth), unchanged && drawnAt));
      if (!unchanged) drawnAt = node;
      sections.get(node).querySelectorAll(".candidate").forEach((card, number) => {
        card.classList.toggle("current", node.replies[number] === reply);
        card.firstChild.setAttribute("aria-pressed", node.replies[number] === reply);
      });
      return sections.get(node);
    });
  }

  function ending({ last, final_board, outcome, score, ending, payoffs }) {
    const parts = last
      ? [board(final_board), el("p", {}, outcomeBadge({ outcomes: { [outcome]: 1 }, score }), ` ${ending}`), payoffs && el("p", {}, spelled(payoffs))]
      : el("p", { class: "faint" }, "Play did not go on from here.");
    return el("div", { class: "ending", tabindex: -1 }, parts);
  }

  function draw(replies) {
    if (replies.at(-1) === path.at(-1)) return;
    path = replies;
    const scrolled = element.querySelector(".map .scroll")?.scrollLeft;
    const map = drawMap(nodes, path, (to) => follow(episode, to, true));
    const shown = decisions();
    const absent = !shown.length && el("p", { class: "faint absent" }, spelled(`${role} has no decision on this branch.`));
    keepOnly(element, [heading, map, ...shown, absent, ending(path.at(-1))].filter(Boolean));
    element.querySelector(".map .scroll")?.scrollTo(scrolled, 0);
  }

  // The card of the path's reply at this depth, or what comes next if its role is hidden.
  function cardAt(from) {
    for (let depth = from; depth < path.length; depth++) {
      const node = nodeAt(nodes, path, depth);
      if (sections.has(node)) return sections.get(node).querySelectorAll(".reply")[node.replies.indexOf(path[depth])];
    }
    return element.lastChild;
  }

  return { element, draw, cardAt };
}
