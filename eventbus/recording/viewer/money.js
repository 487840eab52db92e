// Sums of dollars. They are whole numbers of 1e-30 dollars, as in the library, so they agree with `eventbus stats`.

const PLACES = 30;
const costFormats = new Map();

// Takes exact decimal text, or null for unknown.
function toUnits(dollars) {
  if (dollars === null) return null;
  const [whole, fraction = ""] = dollars.split(".");
  return BigInt(whole + fraction.padEnd(PLACES, "0").slice(0, PLACES));
}

// Cents, or three significant digits where that says more, as the library writes a cost.
function formatCost(units) {
  const digits = units ? Math.min(Math.max(2, PLACES + 3 - String(units).length), 20) : 2;
  if (!costFormats.has(digits)) {
    const options = { minimumFractionDigits: 2, maximumFractionDigits: digits, roundingMode: "halfEven" };
    costFormats.set(digits, new Intl.NumberFormat("en", options));
  }
  return `$${costFormats.get(digits).format(`${units}e-${PLACES}`)}`;
}

class Total {
  units = 0n;
  isPartial = false;
  #isPriced = false;

  // Takes anything with `units` and `isPartial`: a run, or one of its shares.
  add({ units, isPartial }) {
    if (units !== null) this.units += units;
    this.#isPriced ||= units !== null;
    this.isPartial ||= isPartial;
    return this;
  }

  toString() {
    if (!this.isPartial) return formatCost(this.units);
    return this.#isPriced ? `≥ ${formatCost(this.units)}` : "$ ?";
  }
}

const totalOf = (parts) => parts.reduce((total, part) => total.add(part), new Total());
const percentOf = (part, whole) => `${Number(whole) ? (100 * Number(part)) / Number(whole) : 0}%`;
