// The panel that draws describe.js's parts.

const TEXT_LIMIT = 4000;
const BATCH = 100;

function valueView({ value, isCode }) {
  if (value === MASK) return element("div", "masked", search.marked("masked"));
  if (value === "") return element("div", "masked", "empty text");
  const text = asText(value);
  const view = element("div", isCode ? "text code" : "text");
  const found = search.positionIn(text);
  const from = found + search.text.length > TEXT_LIMIT ? Math.max(0, found - 200) : 0;
  const showAll = () => {
    view.replaceChildren(element("span", "", search.marked(text)));
    takeFocus(view);
  };
  view.append(element("span", "", from && "… ", search.marked(text.slice(from, from + TEXT_LIMIT))));
  if (text.length > TEXT_LIMIT) view.append(button("", `Show all ${counted(text.length, "character")}`, showAll));
  return view;
}

const titleOf = (part) => (part.title == null ? [] : search.marked(asText(part.title)));

function tableView({ rows }) {
  const cells = rows.flatMap((row) => [
    element("dt", "text", row.label, titleOf(row)),
    element("dd", "", valueView(valuePart(row.value, isObject(row.value)))),
  ]);
  return element("dl", "", cells);
}

// Far enough to show the first match of the search.
function partViews(items) {
  return batched(items, partView, Math.max(BATCH, items.findIndex((item) => search.inPart(item)) + 1), BATCH);
}

function wholeText(part) {
  if (part.type === "value") return asText(part.value);
  const body = part.items.map(wholeText).join("\n");
  return part.type === "call" || part.tone ? `${part.title}\n${body}` : body;
}

function cardView(part) {
  const isMasked = part.items.every((item) => item.value === MASK) && !part.tone;
  const copy = !isMasked && copyButton("Copy", () => wholeText(part), "Copy all of it");
  const title = part.title != null && element("b", "", titleOf(part));
  return element("div", `card ${part.tone ?? ""}`, copy, title, partViews(part.items));
}

function sectionView(part) {
  const withRole = (card) => (card.title == null ? "" : `${asText(card.title)}:\n`) + wholeText(card);
  const hasContent = part.isChat && part.items.some((card) => card.items.some((item) => item.value !== MASK));
  const all = () => part.items.map(withRole).join("\n\n");
  const copy = hasContent && copyButton("Copy all", all, "Copy every message, with its role");
  const heading = element("div", "heading", element("h3", "", part.label), copy);
  return element("section", "", heading, partViews(part.items));
}

function foldView(part) {
  const view = element("details", "", element("summary", "", element("span", "note", part.label), titleOf(part)));
  let isFilled = false;
  view.fill = () => {
    if (!isFilled) view.append(...part.items.map(partView));
    isFilled = view.open = true;
  };
  view.addEventListener("toggle", view.fill, { once: true });
  view.holdsMatch = () => search.inPart(part);
  return view;
}

const VIEWS = {
  value: valueView,
  table: tableView,
  card: cardView,
  fold: foldView,
  call: (part) => element("div", "call", element("b", "code", titleOf(part)), part.items.map(partView)),
  section: sectionView,
};
const partView = (part) => VIEWS[part.type](part);

function drawDetails(node) {
  const panel = byId("details");
  if (panel.contains(document.activeElement)) panel.focus();
  panel.replaceChildren();
  panel.scrollTop = 0;
  if (!node) return;
  const title = element("div", "title", kindBadge(node), element("h2", "", search.marked(node.name)), stateBadge(node));
  panel.append(withData(title, colouring(node)), ...describe(node).map(partView));
  if (!search.text) return;
  if (!panel.querySelector("mark")) [...panel.querySelectorAll("details")].find((fold) => fold.holdsMatch())?.fill();
  // Not scrollIntoView, which would also move a notebook around the page.
  const below = panel.querySelector("mark")?.getBoundingClientRect().bottom - panel.getBoundingClientRect().top;
  if (below > panel.clientHeight) panel.scrollTop = below - panel.clientHeight / 2;
}
