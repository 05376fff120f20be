"use strict";
// Recorded text enters the page only as text nodes, through these functions.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

function emptied(element) {
  element.replaceChildren();
  return element;
}

// Like replaceChildren, but children that stay are not moved, which would reset their scrolling and focus.
function keepOnly(parent, children) {
  const kept = new Set(children);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  children.forEach((child, index) => parent.children[index] === child || parent.insertBefore(child, parent.children[index] ?? null));
}

const el = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const byId = (id) => document.getElementById(id);
const distinct = (values) => [...new Set(values)];
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const classes = (flags) => Object.keys(flags).filter((name) => flags[name]).join(" ");

// Controls, and characters that reorder or hide text. Joiners stay, since scripts and emoji need them.
const UNSEEN = /(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;
const MARKED = new RegExp(`((?:${UNSEEN.source})+|<\\|\\w+\\|>)`, "u");

function spelled(text) {
  return text.replace(UNSEEN, (char) => {
    const hex = char.codePointAt(0).toString(16);
    return hex.length <= 2 ? `\\x${hex.padStart(2, "0")}` : `\\u${hex.padStart(4, "0")}`;
  });
}

// Text as it was written, with unseen characters spelled out and a chat template's markers dimmed.
function verbatim(text, kind) {
  const parts = text.split(MARKED).map((part, index) => {
    if (index % 2 === 0) return part;
    return el("span", { class: part.startsWith("<") ? "marker" : "unseen" }, spelled(part));
  });
  return el("div", { class: `scroll ${kind}` }, el("pre", {}, parts));
}
