// One episode: its map, and one path through it with all the candidates along the way.

const rounded = (value) => (typeof value === "number" ? String(+value.toPrecision(3)) : value);
const fact = (label, value, kind = "") =>
  value != null && el("span", { class: `fact ${kind}` }, `${label} `, el("b", {}, rounded(value)));
const tag = (text, kind = "") => el("span", { class: `badge ${kind}` }, text);

const piece = ({ source, text }) =>
  source === "sampled" ? verbatim(text, "") : el("div", { class: "given" }, tag(`${source}, not sampled`), verbatim(text, ""));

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

function replyCard(node, reply, number, current, follow) {
  const alone = node.replies.length === 1;
  const head = [
    el("span", {}, alone ? "Reply" : `Reply ${number}`),
    reply.chosen && !alone && node.replies.some((other) => !other.chosen) && tag("taken", "taken"),
    reply.stop_reason === "length" && tag("cut off"),
  ];
  return el(
    "div",
    { class: classes({ reply: true, current: current && !alone, chosen: reply.chosen }) },
    alone
      ? el("div", { class: "head" }, head)
      : el("button", { class: "head", type: "button", "aria-pressed": current, title: "Read this branch", click: follow }, head),
    REPLY_PARTS.map((part) => part(reply, node)),
  );
}

// Goes on from the given replies along the branch that was taken, to an end with the wanted outcome if any.
function completed(nodes, replies, outcome) {
  const path = [...replies];
  const reaches = (reply) => nodes[reply.next]?.replies.some((next) => next.chosen && reaches(next)) ?? reply.success === outcome;
  for (let node = path.length ? nodes[path.at(-1).next] : nodes[0]; node; node = nodes[path.at(-1).next]) {
    const taken = node.replies.filter((reply) => reply.chosen);
    path.push((taken.length > 1 && taken.find(reaches)) || taken[0] || node.replies[0]);
  }
  return path;
}

function titleOf({ source, step }) {
  return source.startsWith("test") ? spelled(source) : `${source}, step ${step}`;
}

function episodePane(episode, role, outcome) {
  const { nodes } = episode;
  const agents = [...new Set(nodes.map((node) => node.agent))];
  const board = (text) => text != null && drawBoard(text, nodes[0].board);
  const pane = el("article", { "aria-label": titleOf(episode) });

  function decision(node, path, depth, boardIsNew) {
    const cards = node.replies.map((reply, number) =>
      replyCard(node, reply, number, reply === path[depth], () => {
        draw([...path.slice(0, depth), reply]);
        pane.querySelector(`[data-depth="${depth}"] [aria-pressed="true"]`).focus({ preventScroll: true });
      }),
    );
    const kind = `decision agent-${agents.indexOf(node.agent) % 4}${node.lookahead ? " lookahead" : ""}`;
    return el(
      "section",
      { class: kind, "data-depth": depth },
      el(
        "h3",
        {},
        el("span", { class: "faint" }, `Turn ${node.turn}`),
        el("span", { class: "agent" }, spelled(node.agent)),
        node.role !== node.agent && tag(spelled(`role ${node.role}`)),
        node.policy !== node.role && tag(spelled(`policy ${node.policy}`)),
        node.lookahead && tag("lookahead, not trained"),
      ),
      el("div", { class: "asked" }, boardIsNew && board(node.board), verbatim(node.prompt, "prompt")),
      el("div", { class: "replies" }, cards),
    );
  }

  function draw(replies) {
    const path = completed(nodes, replies, outcome);
    const sections = [];
    let drawn = null;
    path.forEach((_, depth) => {
      const node = nodes[depth ? path[depth - 1].next : 0];
      if (role && node.role !== role) return;
      sections.push(decision(node, path, depth, node.board !== drawn));
      drawn = node.board;
    });
    const end = path.at(-1);
    const ending = end.last
      ? [board(end.final_board), el("p", {}, outcomeBadge(+end.success, 1), ` ${end.ending}`), el("p", {}, end.payoffs ?? "")]
      : el("p", { class: "faint" }, "Play did not go on from here.");
    const heading = el(
      "h2",
      {},
      titleOf(episode),
      outcomeBadge(episode.successes, episode.trajectories),
      el("small", { class: "faint" }, `episode ${episode.episode}, seed ${episode.seed}`),
    );
    const scrolled = pane.querySelector(".map .scroll")?.scrollLeft;
    pane.replaceChildren();
    filled(pane, {}, [heading, drawMap(nodes, path, draw), sections, el("div", { class: "ending" }, ending)]);
    pane.querySelector(".map .scroll")?.scrollTo(scrolled, 0);
  }

  draw([]);
  return pane;
}
