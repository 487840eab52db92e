// Finding text in what the page shows, and marking it there.

const MAX_MARKS = 500;
// A search works for so long, or on so few spans, before it lets the page take the next letter.
const SLICE_MS = 8;
const MIN_SLICE = 25;
// A run with more spans is searched to its end, in slices, so that showing it is quick.
const LONG_RUN = 200;
// Shorter text turns up by chance inside random ids: hex digits, a UUID, or a provider's "call_…".
const MIN_ID_TEXT = 8;
const RANDOM_ID = /\b(?:[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|[\da-f]{16,})\b|(?<=\b[a-z]{2,12}[_-])(?=[a-z]*\d)[a-z\d]{20,}/gi;
// The tracing keys of what was measured or counted, rather than said.
const FIGURE_KEY = /(^|[._])(tokens|ns|size|count|cost|timestamp|kept_messages|new_parts)$/;

class Search {
  #known = new Map();
  // Each search has folds of its own, so that an earlier one hides no match.
  folded = new Set();

  constructor(text) {
    this.text = text;
    // Inside JSON, a quote or a backslash is shown with its escape.
    const spellings = [text, JSON.stringify(text).slice(1, -1)];
    const source = spellings.map((one) => one.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|");
    this.pattern = text ? new RegExp(source, "i") : null;
    // Digits alone, such as 429, are looked for in errors and content. They would also fit many a time, count or cost.
    this.skipsFigures = /^\d+$/.test(text) && text.length < MIN_ID_TEXT;
    this.skipsIds = text.length < MIN_ID_TEXT;
    this.terms = { text, skipsFigures: this.skipsFigures, skipsIds: this.skipsIds };
    // Those found so far.
    this.runs = text ? [] : allRuns;
    this.finding = this.#findRuns();
  }

  #withoutIds(text) {
    return this.skipsIds ? text.replace(RANDOM_ID, (id) => "\0".repeat(id.length)) : text;
  }

  positionIn(text) {
    return this.pattern?.test(text) ? this.#withoutIds(text).search(this.pattern) : -1;
  }

  #inText(text) {
    return this.positionIn(String(text)) >= 0;
  }

  // The text as nodes, with each match in a <mark>.
  marked(text) {
    if (!text || !this.#inText(text)) return [text];
    const nodes = [];
    let from = 0;
    for (const match of this.#withoutIds(text).matchAll(new RegExp(this.pattern, "gi"))) {
      nodes.push(text.slice(from, match.index), element("mark", "", match[0]));
      from = match.index + match[0].length;
      if (nodes.length >= 2 * MAX_MARKS) break;
    }
    return [...nodes, text.slice(from)];
  }

  inValue(value) {
    if (!this.pattern || value === undefined) return false;
    if (!isObject(value)) return this.#inText(value === MASK ? "masked" : value);
    return this.#once(value, () => Object.entries(value).some(([key, item]) => this.#inEntry(value, key, item)));
  }

  // Line by line as it is shown, so that a value that many spans share is looked at once.
  #inEntry(container, key, item) {
    if (this.skipsFigures && typeof item === "number" && container.input_tokens !== undefined) return false;
    const name = Array.isArray(container) ? "" : `${JSON.stringify(key)}: `;
    if (isObject(item) && !isEmpty(item)) return this.pattern.test(name) || this.inValue(item);
    return this.#inText(name + (typeof item === "string" ? JSON.stringify(item) : asText(item)));
  }

  inPart(part) {
    if (!this.pattern || (this.skipsFigures && (part.isFigure || FIGURE_KEY.test(part.label)))) return false;
    const look = () =>
      this.inValue(part.title) ||
      this.inValue(part.value) ||
      (part.items ?? part.rows ?? []).some((item) => this.inPart(item));
    // The calls of a conversation share the cards of its history.
    return part.type === "card" ? this.#once(part, look) : look();
  }

  inNode(node) {
    if (!this.pattern || this.#cannotMatch(node)) return false;
    const isFound = this.#once(node, () => this.#inRow(node) || describe(node).some((part) => this.inPart(part)));
    if (!isFound) node.lacks = this.terms;
    return isFound;
  }

  // More letters can only narrow a search, unless they make it look in more places.
  #cannotMatch({ lacks }) {
    return lacks?.skipsFigures === this.skipsFigures && lacks.skipsIds === this.skipsIds && this.text.includes(lacks.text);
  }

  #inRow(node) {
    const { kind, name, badge, origin, state, note, cost } = node;
    const figures = this.skipsFigures ? [] : [note, cost, shortCost(cost)];
    return this.#inLine([kind, name, badge, origin, state === "error" ? "failed error" : "", ...figures]);
  }

  inSummary(run) {
    const { name, verdict, started, duration, usage, cost, hint, causeTitle, causeText, tags, feedback } = run;
    const figures = this.skipsFigures ? [] : [started, duration, usage, shortCost(cost)];
    const texts = [name, verdict, ...figures, hint, causeTitle, causeText];
    return this.#inLine([...texts, ...tags, ...feedback.map(feedbackLabel)]);
  }

  #inLine(texts) {
    return this.#inText(texts.filter(Boolean).join(" "));
  }

  #once(subject, look) {
    if (!this.#known.has(subject)) this.#known.set(subject, look());
    return this.#known.get(subject);
  }

  // Yields how far it is now and then, so that the caller can let the page breathe.
  *#findRuns() {
    if (!this.pattern) return;
    const all = allRuns.reduce((sum, run) => sum + run.size, 0);
    let [before, steps, began] = [0, 0, performance.now()];
    for (const run of allRuns) {
      let isFound = !this.#cannotMatch(run) && this.inSummary(run);
      for (let index = 0; index < run.size && !this.#cannotMatch(run); index++) {
        if (++steps > MIN_SLICE && performance.now() - began > SLICE_MS) {
          yield (before + index) / all;
          [steps, began] = [0, performance.now()];
        }
        if (isFound && run.size <= LONG_RUN) break;
        // A node's details speak of its children, so the first of those must be unpacked too.
        run.nodeAt(Math.min(index + 1, run.size - 1));
        isFound = this.inNode(run.nodeAt(index)) || isFound;
      }
      before += run.size;
      if (isFound) this.runs.push(run);
      else if (!this.#cannotMatch(run)) run.lacks = this.terms;
    }
    // Drawing the result takes a slice of its own.
    if (all > LONG_RUN) yield 1;
  }
}

const NO_SEARCH = new Search("");
// The search that the page shows. The next takes its place only when it has ended.
let search = NO_SEARCH;
const markedSpan = (className, text) => text && element("span", className, search.marked(text));
