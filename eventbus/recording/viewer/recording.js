// The page's data, as _page_data.py writes it. A run's spans are unpacked when they are first needed.

const MASK = "** MASKED **";
const { about, pool, runs: runRows } = JSON.parse(byId("data").textContent);
const FIRST_EVENT = 7;
const unpacked = new Map();

function unpack(place) {
  const entry = pool[place];
  if (!Array.isArray(entry)) return entry;
  if (!unpacked.has(place)) unpacked.set(place, unpackEntry(entry[0], entry.slice(1)));
  return unpacked.get(place);
}

function unpackEntry(head, places) {
  if (head === -3) return places;
  if (head === -2) return BigInt(places[0]);
  if (head === -1) return places.map(unpack);
  return Object.fromEntries(unpack(head).map((key, index) => [key, unpack(places[index])]));
}

class SpanNode {
  constructor(run, [spanId, at, length, duration, note, cost, facts, ...events]) {
    Object.assign(this, unpack(facts), { run, spanId, at, length, duration, note: unpack(note), cost: unpack(cost) });
    this.events = events.map(([offset, fields, id, durationNs]) => ({
      offset,
      fields: unpack(fields),
      id,
      durationNs,
    }));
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

  // An error ends every span that it crosses. This is the one where it began.
  get isOrigin() {
    const isTrouble = this.state === "error" || this.state === "never ended";
    return isTrouble && !this.children.some((child) => child.state === this.state);
  }

  get isInVerdict() {
    return this.isOrigin || this.state === "refused";
  }
}

class Run {
  #rows;
  #nodes = [];
  #path = [];

  constructor([traceId, began, length, durationNs, dollars, duration, cost, usage, hint, facts, shares, leads, rows]) {
    const { cause, ...rest } = unpack(facts);
    Object.assign(this, rest, { traceId, length, durationNs, duration, leads, id: traceId ?? "none" });
    Object.assign(this, { began: BigInt(began), cost: unpack(cost), usage: unpack(usage), hint: unpack(hint) });
    [this.causeIndex, this.causeTitle, this.causeText] = cause ?? [];
    this.units = toUnits(dollars);
    this.time = Number(this.began / 1000000n);
    this.started = formatTime(this.time);
    this.outcome = this.state === "error" ? "failed" : this.state;
    this.look = this.state === "ok" && this.verdict !== "ok" ? "recovered" : this.state;
    this.size = rows.length;
    this.shares = shares.map(([owner, part]) => ({ ...unpack(owner), units: toUnits(part ?? null) }));
    this.#rows = rows;
  }

  // Nodes come depth first, so a node's parent is the latest one a level up.
  nodeAt(index) {
    while (this.#nodes.length <= index) {
      const node = new SpanNode(this, this.#rows[this.#nodes.length]);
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
    const index = this.#rows.findIndex((row) => (row[0] ?? row[FIRST_EVENT][2]) === id);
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

const allRuns = runRows.map((row) => new Run(row));
const feedbackLabel = ([, name, score]) => (score == null ? name : `${name}: ${score}`);
