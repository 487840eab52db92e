// What there is to say about a span, as plain parts. details.js draws them and search.js looks through them, so that
// whatever is shown can be found. A part has `items`, `rows` or a `value`. Its `label` is our wording, and its `title`
// is from the recording.

const CONTENT = {
  "tool_request.inputs": "Arguments",
  "tool_result.output": "Result",
  inputs: "Inputs",
  input: "Input",
  "step_result.outputs": "Outputs",
  output: "Output",
  query: "Query",
  documents: "Documents",
  text: "Text",
  data: "Data",
  comment: "Comment",
};
const USAGE = {
  input_tokens: "Input tokens",
  cached_tokens: "  read from cache",
  cache_write_tokens: "  written to cache",
  output_tokens: "Output tokens",
  reasoning_tokens: "  reasoning",
};
const ENVELOPE = /^(name|event_type|event_class|catalogue_class|owns_span|refused|outcome|traceparent|exception\..*)$/;
const ORIGINS = {
  inferred: "Inferred: a reply asked for this tool, and a later request had its result. Its time is that between the two.",
  replayed: "Replayed: the answer came from a recording, so it cost nothing.",
};
const PARTLY_PRICED = "Partly priced: its tier, or some of what it used, has no known rate.";

const isObject = (value) => typeof value === "object" && value !== null;
const isEmpty = (value) => value == null || value === "" || (isObject(value) && !Object.keys(value).length);
const asList = (value) => (isEmpty(value) ? [] : Array.isArray(value) ? value : [value]);
const entriesOf = (value) => (isObject(value) ? Object.entries(value) : []);
const asCount = (value) => (typeof value === "number" || typeof value === "bigint" ? formatCount(value) : value);

const valuePart = (value, isCode = typeof value !== "string") => ({ type: "value", value, isCode });
const labelled = (label, value) => value != null && value !== "" && { label, value };
const figure = (label, value) => labelled(label, value) && { label, value, isFigure: true };
const titled = (entries) => entries.map(([title, value]) => value !== null && { title, value });

function group(type, items, more) {
  const present = items.filter(Boolean);
  return present.length > 0 && { type, items: present, ...more };
}

function table(rows) {
  const present = rows.filter(Boolean);
  return present.length > 0 && { type: "table", rows: present };
}

const section = (label, ...items) => group("section", items.flat(), { label });
const chat = (label, messages) => group("section", messages.map(messageCard), { label, isChat: true });
const card = (value, title) => group("card", partsOf(value).map((part) => valuePart(part)), { title });
const callPart = (call) =>
  isObject(call) ? group("call", [valuePart(call.inputs ?? {})], { title: call.name }) : null;

// A list of a message's parts, or any other value. A part's text is shown as text, and then any other keys that it has.
function partsOf(value) {
  const hasText = (part) => typeof part?.text === "string" && /(^|_)text$/.test(part.type ?? "text");
  const split = ({ type, text, ...rest }) => (Object.values(rest).every(isEmpty) ? [text] : [text, rest]);
  return Array.isArray(value) && value.some(hasText) ? value.flatMap((part) => (hasText(part) ? split(part) : [part])) : [value];
}

// Every call of a conversation repeats its history, as the same objects.
const messageCards = new WeakMap();

function messageCard(message) {
  if (!isObject(message) || !("content" in message)) return card(message);
  if (!messageCards.has(message)) {
    const { content, role, tool_requests: requests, tool_result: result } = message;
    const calls = asList(requests).map(callPart);
    const said = isEmpty(content) && (calls.length || result) ? [] : partsOf(content);
    if (isObject(result) && (!said.length || result.output !== content)) said.push(...partsOf(result.output ?? null));
    messageCards.set(message, group("card", [...said.map((block) => valuePart(block)), ...calls], { title: role }));
  }
  return messageCards.get(message);
}

function errorCard(fields, state) {
  const part = (name) => fields[`exception.${name}`];
  if (!part("type")) return null;
  const title = [part("type"), part("status_code") && `HTTP ${part("status_code")}`, part("is_timeout") && "timeout"];
  const frames = asList(part("frames"))
    .filter(isObject)
    .map((frame) => `${frame.file}:${frame.line} in ${frame.function}`);
  const traceback = part("traceback") !== MASK && part("traceback");
  const where = frames.length && valuePart(frames.join("\n"), true);
  const items = [
    (part("message") || !where) && valuePart(part("message") ?? ""),
    // The place of a refusal or a cancellation seldom matters.
    state === "error" ? where : group("fold", [where], { label: "Frames" }),
    traceback && group("fold", [valuePart(traceback, true)], { label: "Full traceback" }),
  ];
  return group("card", items, {
    title: title.filter(Boolean).join(" · "),
    tone: state === "error" ? "failure" : "warning",
  });
}

function usageTable(node, fields) {
  const billed = (name) => fields[`completion.${name}`] ?? fields[name];
  const cost = node.ownCost ?? node.cost;
  return table([
    ...Object.entries(USAGE).map(([key, label]) => figure(label, asCount(billed(`token_usage.${key}`)))),
    ...titled(entriesOf(billed("token_usage.details")).map(([name, count]) => [name, asCount(count)])),
    figure("Cost", cost.replace("cost ", "")),
    figure("Provider's figure", billed("reported_cost") != null ? `$${billed("reported_cost")}` : null),
    labelled("Note", cost.startsWith("at least") ? PARTLY_PRICED : null),
    labelled("Note", fields.already_spent ? "This spend was learned of afterwards." : null),
    labelled("Provider", fields["llm.provider"] ?? fields["model.provider"]),
    labelled("Answered by", billed("model_id")),
    labelled("Service tier", billed("service_tier")),
    labelled("Finish reason", billed("finish_reason")),
  ]);
}

function chatSections(node, fields) {
  const { prompt, completion } = fields;
  const replies = completion === MASK ? [MASK] : [completion?.message, ...asList(completion?.alternatives)];
  const tools = asList(prompt?.tools).map((tool) => tool?.name ?? tool);
  return [
    chat("Prompt", asList(prompt?.messages ?? prompt)),
    section("Request", table([labelled("Tools", tools.join(", ")), ...titled(entriesOf(prompt?.generation_config))])),
    section("Reasoning", completion?.reasoning && card(completion.reasoning)),
    section(
      "Hosted tool calls",
      asList(completion?.hosted_tool_calls).map((call) => card(call?.inputs ?? call, call?.name)),
    ),
    section("Reply", node.state === "refused" ? [] : replies.filter(Boolean).map(messageCard)),
  ];
}

function contentSections(node, fields) {
  // An end event always has a payload. After a failure, an empty one means that there was no result.
  const isShown = (key) =>
    node.state === "ok" ? fields[key] !== null || key === "tool_result.output" : !isEmpty(fields[key]);
  const keys = Object.keys(CONTENT).filter((key) => key in fields && isShown(key));
  return keys.map((key) => section(CONTENT[key], card(fields[key])));
}

function streamSection(node, fields) {
  if (fields.completion) return null;
  const streams = node.events.map((event) => event.fields).filter(isChunk);
  return section(
    "Streamed",
    streams.map((stream) => card(stream.chunk ?? stream.content ?? null)),
  );
}

const isChunk = (fields) =>
  /^(ConversationMessageStreamChunk|ToolExecutionStreamingChunkReceived)Event$/.test(fields.event_type);
const chunksIn = ({ fields }) => (isChunk(fields) && fields.chunk_count) || 1;

function eventFold(event, run) {
  const { offset, fields, id, durationNs } = event;
  const timestamp = String(run.began + BigInt(Math.round(offset)));
  const entries = [
    ...Object.entries(fields),
    ["duration_ns", durationNs ?? null],
    ["event_id", id],
    ["timestamp", timestamp],
  ];
  // These keys are on nearly every event, so they count as our wording: a search for "refused" should not find them.
  const rows = entries.map(([key, value]) => labelled(key, value));
  const title = chunksIn(event) > 1 ? `${formatCount(chunksIn(event))} × ${fields.name}` : fields.name;
  return group("fold", [table(rows)], { label: `+${formatOffset(offset)}`, title });
}

function describe(node) {
  const { fields, events, run } = node;
  const firstChunk = node.spanId && events.find((event) => isChunk(event.fields));
  const added = events.map((event) => event.fields.message).filter((message) => message?.role);
  const others =
    node.length === null ? Object.entries(fields).filter(([key]) => !ENVELOPE.test(key) && !(key in CONTENT)) : [];
  const hasOwnCost = node.isPaid && (node.ownCost ?? node.cost) === node.cost;
  const ids = [
    ["trace_id", run.traceId],
    ["span_id", node.spanId],
    ["parent_span_id", node.parent?.spanId ?? node.parentId],
  ];
  return [
    table([
      figure("Start", `+${formatOffset(node.at)}`),
      figure("Duration", node.duration),
      figure("First chunk", firstChunk ? `after ${formatOffset(firstChunk.offset - events[0].offset)}` : null),
      figure(
        node.children.length ? "Cost, with inner spans" : "Cost",
        hasOwnCost ? null : node.cost.replace("cost ", ""),
      ),
      labelled("Stopped by", fields.stopped_by),
      labelled("Note", node.remark),
      labelled("Note", ORIGINS[node.origin]),
    ]),
    section(node.state === "error" ? "Error" : "Exception", errorCard(fields, node.state)),
    section("Usage", node.isPaid && usageTable(node, fields)),
    section("Tokens by part, estimated", node.isPaid && partsTable(node)),
    section("Fields", !node.isPaid && node.kind !== "charge" && table(titled(others))),
    ...chatSections(node, fields),
    ...contentSections(node, fields),
    streamSection(node, fields),
    chat("Messages", isEmpty(fields.messages) ? added : asList(fields.messages)),
    section(
      counted(
        events.reduce((sum, event) => sum + chunksIn(event), 0),
        "event",
      ),
      events.map((event) => eventFold(event, run)),
    ),
    section(
      "Span",
      table([
        ...ids.map(([label, id]) => labelled(label, id)),
        ...Object.entries(node.span).map(([key, value]) => spanRow(key, value)),
      ]),
    ),
  ].filter(Boolean);
}

function spanRow(key, value) {
  if (key.startsWith("metadata.")) return { title: key, value };
  return labelled(key.replace("span.", ""), Array.isArray(value) ? value.join(key === "tags" ? ", " : " › ") : value);
}
