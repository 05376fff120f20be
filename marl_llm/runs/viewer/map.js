// The whole tree at a glance: a dot for each reply, and a column for each depth.

const signOf = (advantage) => (advantage > 0 ? "good" : advantage < 0 ? "bad" : "even");

// `path` holds the replies being read, and `follow` is called with those that lead to a clicked dot.
function drawMap(nodes, path, follow) {
  const columns = [];
  for (let open = [{ node: nodes[0], parent: null }]; open.length; ) {
    const column = open.flatMap(({ node, parent }) => node.replies.map((reply) => ({ node, reply, parent })));
    columns.push(column);
    open = column.filter(({ reply }) => reply.next != null).map((dot) => ({ node: nodes[dot.reply.next], parent: dot }));
  }
  const most = Math.max(...columns.map((column) => column.length));
  if (most === 1) return null;

  const [across, down] = [64, Math.min(18, Math.max(5, 180 / most))];
  const height = most * down + 8;
  const start = { x: 6, y: height / 2 };
  const onPath = new Set(path);
  const [edges, dots] = [[], []];
  columns.forEach((column, depth) =>
    column.forEach((dot, place) => {
      const { node, reply, parent } = dot;
      const from = parent ?? start;
      dot.x = 44 + depth * across;
      dot.y = height / 2 + (place - (column.length - 1) / 2) * down;
      const middle = (from.x + dot.x) / 2;
      const state = classes({ chosen: reply.chosen, lookahead: node.lookahead, current: onPath.has(reply) });
      const d = `M${from.x} ${from.y}C${middle} ${from.y} ${middle} ${dot.y} ${dot.x} ${dot.y}`;
      edges[reply.chosen || onPath.has(reply) ? "push" : "unshift"](svg("path", { class: state, d })); // later is on top
      const click = () => {
        const replies = [];
        for (let at = dot; at; at = at.parent) replies.unshift(at.reply);
        follow(replies);
      };
      const title = svg("title", {}, spelled(`turn ${node.turn}, ${node.agent}: ${reply.reply.slice(0, 200)}`), reply.last && spelled(` (${reply.score ?? reply.outcome})`));
      const shape = { cx: dot.x, cy: dot.y, r: Math.min(5.5, down / 2 - 0.5) };
      dots.push(svg("circle", { class: `${state} ${signOf(reply.advantage)}`, ...shape, click }, title));
      if (SIGNS[reply.outcome] && down >= 10) {
        dots.push(svg("text", { class: MOODS[reply.outcome], x: dot.x + 9, y: dot.y + 4 }, SIGNS[reply.outcome]));
      }
    }),
  );
  const size = { width: 10 + columns.length * across, height };
  return el(
    "figure",
    { class: "map" },
    el("div", { class: "scroll" }, svg("svg", { ...size, role: "img", "aria-label": "The episode's tree" }, edges, dots)),
    el("figcaption", {}, "Advantage: green above 0, red below. Dashed: lookahead. Click a reply to read its branch."),
  );
}
