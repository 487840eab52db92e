// The address names what is on the page, so that a link, a reload and Back all land there.

const NO_FILTERS = { q: "", failures: false, outcome: "", tag: "" };
// In a notebook the page is a frame's text. It has no address, and the history is the notebook's.
const hasAddress = /^(file|https?):$/.test(location.protocol);
let lastStep = null;
let retry;

function currentLink() {
  const { run, node, q, failures, outcome, tag, sort } = view;
  const named = {
    run: run?.id,
    span: node?.id,
    q,
    failures: failures && "1",
    outcome,
    tag,
    sort: sort !== "oldest" && sort,
  };
  const link = new URL(location.href);
  link.hash = new URLSearchParams(Object.entries(named).filter(([, value]) => value));
  return link.href;
}

// Steps of one kind in a row, such as typing or the arrow keys, are one entry in the history. A click is always its own.
function writeAddress(step) {
  clearTimeout(retry);
  if (!hasAddress || currentLink() === location.href) return;
  try {
    history[step && step === lastStep ? "replaceState" : "pushState"](null, "", currentLink());
  } catch {
    // Browsers refuse, or ignore, more than so many changes a second.
  }
  if (currentLink() === location.href) lastStep = step;
  else retry = setTimeout(writeAddress, 1000, step);
}

function readAddress() {
  clearTimeout(retry);
  lastStep = null;
  const named = new URLSearchParams(hasAddress ? location.hash.slice(1) : "");
  const text = (name) => named.get(name) ?? "";
  const offered = (name) => ([...byId(name).options].some((option) => option.value === text(name)) ? text(name) : "");
  const run = text("run") ? allRuns.find((one) => one.id.startsWith(text("run"))) : undefined;
  const node = run?.nodes.find((one) => one.id === text("span"));
  return {
    filters: {
      q: text("q"),
      failures: named.has("failures"),
      outcome: offered("outcome"),
      tag: offered("tag"),
      sort: offered("sort") || "oldest",
    },
    run,
    node,
    missing: text("run") && !run ? "run" : run && text("span") && !node ? "span" : "",
  };
}
