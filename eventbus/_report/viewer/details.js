const MASK = "** MASKED **";
const TEXT_LIMIT = 4000;
const BATCH = 100;
const CONTENT = {
  "tool_request.inputs": "Arguments",
  "tool_result.output": "Result",
  inputs: "Inputs",
  "step_result.outputs": "Outputs",
  output: "Output",
  query: "Query",
  documents: "Documents",
  text: "Text",
  data: "Data",
};
const USAGE = {
  input_tokens: "Input tokens",
  cached_tokens: "  read from cache",
  cache_write_tokens: "  written to cache",
  output_tokens: "Output tokens",
  reasoning_tokens: "  reasoning",
};

const isEmpty = (value) => value == null || value === "" || (typeof value === "object" && !Object.keys(value).length);
const asList = (value) => (isEmpty(value) ? [] : Array.isArray(value) ? value : [value]);

function valueView(value, className = typeof value === "object" ? "code" : "") {
  if (value === MASK) return element("div", "masked", "masked");
  const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  const view = element("div", `text ${className}`, text.slice(0, TEXT_LIMIT));
  if (text.length > TEXT_LIMIT) {
    view.append(button(`Show all ${counted(text.length, "character")}`, () => view.replaceChildren(text)));
  }
  return view;
}

function table(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== "");
  const cells = known.flatMap(([key, value]) => [element("dt", "text", key), element("dd", "", valueView(value))]);
  return cells.length ? element("dl", "", ...cells) : null;
}

function batched(items, draw, from = 0) {
  const view = element("div", "", ...items.slice(from, from + BATCH).map(draw));
  const left = items.length - from - BATCH;
  if (left > 0) {
    const more = button(`Show more (${left.toLocaleString("en")} left)`, () => {
      more.replaceWith(...batched(items, draw, from + BATCH).childNodes);
    });
    view.append(more);
  }
  return items.length ? view : null;
}

const section = (title, body) => body && element("section", "", element("h3", "", title), body);

function messageView(message) {
  if (typeof message !== "object" || !message) return element("div", "card", valueView(message));
  const parts = asList(message.content).map((part) => valueView(part?.type === "text" ? (part.text ?? part) : part));
  const calls = asList(message.tool_requests).filter((call) => call?.name);
  const callViews = calls.map((call) => valueView(`${call.name}(${JSON.stringify(call.inputs)})`, "code"));
  return element("div", "card", element("b", "", String(message.role ?? "")), ...parts, ...callViews);
}

function errorView(event) {
  const part = (name) => event[`exception.${name}`];
  const title = [part("type"), part("status_code") && `HTTP ${part("status_code")}`, part("is_timeout") && "timeout"];
  const frames = asList(part("frames")).map((frame) => `${frame.file}:${frame.line} in ${frame.function}`);
  const hasTraceback = part("traceback") && part("traceback") !== MASK;
  return element(
    "div",
    "card failure",
    element("b", "", title.filter(Boolean).join(" · ")),
    part("message") && valueView(part("message")),
    frames.length && valueView(frames.join("\n"), "code"),
    hasTraceback && disclosure(["Full traceback"], () => valueView(part("traceback"), "code")),
  );
}

function disclosure(summary, drawBody) {
  const view = element("details", "", element("summary", "", ...summary));
  view.addEventListener("toggle", () => view.append(drawBody()), { once: true });
  return view;
}

function eventView([offset, event]) {
  const summary = [element("span", "note", `+${formatOffset(offset)}`), event.name];
  return disclosure(summary, () => table(Object.entries(event)));
}

function drawDetails(node, run) {
  const panel = byId("details");
  panel.scrollTop = 0;
  if (!node) return panel.replaceChildren();
  const own = node.own.map((index) => node.events[index][1]);
  const fields = Object.assign({}, ...own);
  const added = node.events.filter(([, event]) => event.message?.role).map(([, event]) => event.message);
  const chunks = node.events.map(([, event]) => event.chunk).filter((chunk) => typeof chunk === "string");
  const streamed = !fields.completion && chunks.length && (chunks.includes(MASK) ? MASK : chunks.join(""));
  const replies = [fields.completion?.message, ...asList(fields.completion?.alternatives).filter((one) => one?.role)];
  const content = Object.entries(CONTENT).filter(([key]) => !isEmpty(fields[key]));
  const usage = Object.entries(USAGE).map(([key, label]) => [
    label,
    fields[`completion.token_usage.${key}`]?.toLocaleString("en"),
  ]);
  const title = element("div", "line", kindBadge(node), element("h2", "", node.name), stateBadge(node, run));
  const parts = [
    withData(title, { kind: node.kind, state: node.state }),
    table([["Start", `+${formatOffset(node.at)}`], ["Duration", node.duration], ["Note", node.remark]]),
    section(node.state === "error" ? "Error" : "Exception", fields["exception.type"] && errorView(fields)),
    section("Usage", table([...usage, ["Cost", node.cost], ["Finish reason", fields["completion.finish_reason"]]])),
    section("Prompt", batched(asList(fields.prompt?.messages ?? fields.prompt), messageView)),
    section("Reply", batched(replies.filter((reply) => reply && node.state !== "refused"), messageView)),
    section("Streamed so far", streamed && messageView(streamed)),
    ...content.map(([key, label]) => section(label, messageView({ content: [fields[key]] }))),
    section("Messages", batched(isEmpty(fields.messages) ? added : asList(fields.messages), messageView)),
    section(counted(node.events.length, "event"), batched(node.events, eventView)),
    section("Span", table(Object.entries(node.span))),
  ];
  panel.replaceChildren(...parts.filter(Boolean));
}
