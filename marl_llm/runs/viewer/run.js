// The recorded run, and the paths through an episode's tree. A path is a list of replies from the root.

const run = JSON.parse(byId("data").textContent);
const roles = distinct([...run.episodes.flatMap(({ nodes }) => nodes.map(({ role }) => role)), run.role ?? []].flat());

const isTest = ({ source }) => source.startsWith("test");
const titleOf = (episode) => spelled(isTest(episode) ? episode.source : `${episode.source}, step ${episode.step}`);
const subtitleOf = ({ episode, seed }) => `episode ${episode}, seed ${seed}`;
const idOf = (episode) => (episode ? `${episode.source}/${episode.step}/${episode.episode}` : "");
const episodesById = new Map(run.episodes.map((episode) => [idOf(episode), episode]));

// A seed alone is not enough: an evaluation with other settings gives it another problem.
function sameProblem({ seed, nodes: [first] }) {
  return run.episodes.filter(
    (other) => other.seed === seed && other.nodes[0].prompt === first.prompt && other.nodes[0].board === first.board,
  );
}

const sameProblemById = (id) => (episodesById.has(id) ? sameProblem(episodesById.get(id)) : []);
const nodeAt = (nodes, path, depth) => nodes[depth ? path[depth - 1].next : 0];

// Goes on from the given replies along the branch that was taken, to an end with the wanted outcome if any.
function completed(nodes, replies, outcome) {
  const path = [...replies];
  const reaches = (reply) => nodes[reply.next]?.replies.some((next) => next.chosen && reaches(next)) ?? reply.outcome === outcome;
  for (let node; (node = nodeAt(nodes, path, path.length)); ) {
    const taken = node.replies.filter((reply) => reply.chosen);
    path.push((taken.length > 1 && taken.find(reaches)) || taken[0] || node.replies[0]);
  }
  return path;
}

function pathTo(nodes, node) {
  const parents = new Map(nodes.flatMap((parent) => parent.replies.map((reply) => [nodes[reply.next], [parent, reply]])));
  const path = [];
  for (let at = node; parents.has(at); at = parents.get(at)[0]) path.unshift(parents.get(at)[1]);
  return path;
}

// A branch names a path by its replies' numbers, as in "0.2.1".
const branchOf = (nodes, path) => path.map((reply, depth) => nodeAt(nodes, path, depth).replies.indexOf(reply)).join(".");

// Null if the episode has no such branch.
function pathOf(nodes, branch) {
  const path = [];
  for (const number of branch ? branch.split(".") : []) {
    const reply = /^\d+$/.test(number) && nodeAt(nodes, path, path.length)?.replies[+number];
    if (!reply) return null;
    path.push(reply);
  }
  return path;
}
