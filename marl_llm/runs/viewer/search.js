// Finding text in episodes, and marking it. Text is searched as the page prints it.

const literal = (text) => text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replace(/\s+/g, "\\s+");

// Null if there is nothing to search for. `within` is "prompts", "replies", or "replies/ROLE".
function queryOf({ search, within, role }) {
  const words = search.trim();
  if (!words) return null;
  const [, episode, seed] = words.match(/^(?:episode\s+(\d+),?\s*)?(?:(?:seed\s+)?(\d+))?$/i) ?? [];
  const covers = ({ node, reply }) =>
    (!role || node.role === role) && (reply ? ["", "replies", `replies/${node.role}`] : ["", "prompts"]).includes(within);
  return { pattern: new RegExp(literal(words), "giu"), covers, ...(!within && { episode, seed }) };
}

// A few digits stand in most seeds, and are more likely a number in the text.
const SEED_PART = 4;
const namesSeed = (digits, seed) => digits === seed || (digits.length >= SEED_PART && seed.includes(digits));
const namesEpisode = ({ episode, seed }, other) =>
  Boolean(episode ?? seed) && (!episode || +episode === other.episode) && (!seed || namesSeed(seed, other.seed));

const passages = new Map();

// Each prompt and reply. `id` is the `data-passage` of the element that shows it.
function passagesOf(episode) {
  if (!passages.has(episode)) {
    const said = ({ reply, spans }) => spans?.map(({ text }) => text).join("") ?? reply;
    const all = episode.nodes.flatMap((node, index) => [
      { id: `${index}`, node, text: spelled(node.prompt) },
      ...node.replies.map((reply, number) => ({ id: `${index}.${number}`, node, reply, text: spelled(said(reply)) })),
    ]);
    passages.set(episode, all);
  }
  return passages.get(episode);
}

const isFound = (query, episode) =>
  namesEpisode(query, episode) || passagesOf(episode).some((each) => query.covers(each) && each.text.search(query.pattern) >= 0);

// Every match in the episode's tree. One in the title has no node.
function matchesIn(query, episode) {
  const inTitle = namesEpisode(query, episode) ? [{ id: "title", start: 0, end: subtitleOf(episode).length }] : [];
  const inText = passagesOf(episode)
    .filter(query.covers)
    .flatMap((each) => [...each.text.matchAll(query.pattern)].map(({ 0: text, index }) => ({ ...each, start: index, end: index + text.length })));
  return [...inTitle, ...inText].map((match) => ({ ...match, episode }));
}

// Marks those of the matches that the pane shows, in place of any earlier marks.
function markMatches(pane, matches) {
  for (const mark of pane.querySelectorAll("mark")) mark.replaceWith(...mark.childNodes);
  pane.normalize();
  const shown = new Map([...pane.querySelectorAll("[data-passage]")].map((element) => [element.dataset.passage, { element, own: [] }]));
  for (const match of matches) shown.get(match.id)?.own.push(match);
  for (const { element, own } of shown.values()) if (own.length) markPassage(element, own);
}

// A match may run over several text nodes, as it does over a chat template's marker.
function markPassage(element, matches) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) if (!walker.currentNode.parentElement.closest(".badge")) texts.push(walker.currentNode);
  let offset = 0;
  for (const text of texts) {
    const parts = [];
    let done = 0;
    for (const { start, end, number } of matches) {
      const [from, to] = [Math.max(start - offset, 0), Math.min(end - offset, text.length)];
      if (from >= to) continue;
      parts.push(text.data.slice(done, from), el("mark", { "data-match": number }, text.data.slice(from, to)));
      done = to;
    }
    offset += text.length;
    if (parts.length) text.replaceWith(filled(new DocumentFragment(), {}, [parts, text.data.slice(done)]));
  }
}
