// The page's data, as _page_data.py writes it. A run's spans are unpacked when they are first needed.

const MASK = "** MASKED **";
const { about, pool, runs: runRows } = JSON.parse(byId("data").textContent);
const FIRST_EVENT = 4;
const unpacked = new Map();

function unpack(place) {
  const entry = pool[place];
  if (!Array.isArray(entry)) return entry;
  if (!unpacked.has(place)) unpacked.set(place, unpackEntry(entry[0], entry.slice(1)));
  return unpacked.get(place);
}

function unpackEntry(head, places) {
  if (head === -4) return places.flatMap(unpack);
  if (head === -3) return places;
  if (head === -2) return BigInt(places[0]);
  if (head === -1) return places.map(unpack);
  return Object.fromEntries(unpack(head).map((key, index) => [key, unpack(places[index])]));
}

class SpanNode {
  constructor(run, [spanId, at, length, duration, ...stamps], [note, cost, facts, ...fields]) {
    Object.assign(this, facts, { run, spanId, at, length, duration, note, cost });
    this.events = stamps.map(([offset, id, durationNs], index) => ({ offset, id, durationNs, fields: fields[index] }));
    this.id = spanId ?? this.events[0].id;
    this.children = [];
  }

  // Those of the events that start and end it.
  get fields() {
    const fields = Object.create(null);
    for (const index of this.own) {
      const own = this.events[index].fields;
      for (const key in own) fields[key] = own[key] ?? fields[key] ?? null;
    }
    return fields;
  }

  get badge() {
    const { run, state } = this;
    if (this === run.cause && state === "error") return "root cause";
    if (state === "cancelled" && this.fields.stopped_by) return "stopped";
    if (state === "error") return "failed";
    return state === "ok" || state === "unknown" ? "" : state;
  }

  // How it came to be in the recording, unless it simply ran.
  get origin() {
    return ["inferred", "replayed"].find((flag) => this.own.some((index) => this.events[index].fields[flag] === true));
  }

  // An error ends every span that it crosses. This is the one where it began.
  get isSource() {
    const isTrouble = this.state === "error" || this.state === "never ended";
    return isTrouble && !this.children.some((child) => child.state === this.state);
  }

  get isInVerdict() {
    return this.isSource || this.state === "refused";
  }
}

class Run {
  #rows;
  #places;
  #nodes = [];
  #path = [];

  // The pool's list at `place` has the run's values, and then those of each row.
  constructor([traceId, began, failedAfter, length, durationNs, duration, dollars, leads, picture, rows], place) {
    const [{ cause, outcomes, ...facts }, cost, usage, hint, owners] = unpack(pool[place][1]);
    Object.assign(this, facts, { traceId, length, durationNs, duration, leads, picture, cost, usage, hint });
    Object.assign(this, { id: traceId ?? "none", began: BigInt(began), units: toUnits(dollars[0]), size: rows.length });
    [this.causeIndex, this.causeTitle, this.causeText] = cause ?? [];
    this.time = Number(this.began / 1000000n);
    this.failed = failedAfter !== null;
    this.failedAt = this.failed ? Number((this.began + BigInt(Math.round(failedAfter))) / 1000000n) : null;
    this.started = formatTime(this.time);
    this.outcomes = outcomes.map((word) => (word === "error" ? "failed" : word));
    this.look = this.state === "ok" && this.verdict !== "ok" ? "recovered" : this.state;
    this.shares = owners.map((owner, index) => ({ ...owner, units: toUnits(dollars[index + 1]) }));
    this.#rows = rows;
    this.#places = pool[place].slice(2);
  }

  // Nodes come depth first, so a node's parent is the latest one a level up.
  nodeAt(index) {
    while (this.#nodes.length <= index) {
      const node = new SpanNode(this, this.#rows[this.#nodes.length], unpack(this.#places[this.#nodes.length]));
      node.index = this.#nodes.length;
      this.#path[node.depth] = node;
      node.parent = this.#path[node.depth - 1];
      node.parent?.children.push(node);
      this.#nodes.push(node);
    }
    return this.#nodes[index];
  }

  get nodes() {
    this.nodeAt(this.size - 1);
    return this.#nodes;
  }

  // By the id of its span, or else of its event.
  find(id) {
    const index = this.#rows.findIndex((row) => (row[0] ?? row[FIRST_EVENT][1]) === id);
    return index < 0 ? undefined : this.nodes[index];
  }

  // `name` is "costliest" or "slowest".
  lead(name) {
    return this.leads[name] && this.nodes[this.leads[name][0]];
  }

  get cause() {
    return this.nodes[this.causeIndex];
  }
}

const allRuns = runRows.map((row) => new Run(...row)).sort((one, other) => Number(one.began - other.began));
const feedbackLabel = ([, name, score]) => (score == null ? name : `${name}: ${score}`);
