// Predicts as leastwise's own predict does, from the model that report/panel.py put in the page.
const model = JSON.parse(document.getElementById("model").textContent);
const element = (id) => document.getElementById(id);
const DAY = 86400000;
const dot = (a, b) => a.reduce((sum, x, i) => sum + x * b[i], 0);
const quadratic = (lower, q) => dot(lower.map((row, i) => 2 * dot(row, q) - (row[i] ?? 0) * q[i]), q);
const stamp = (days) => new Date(Math.round(days * DAY)).toJSON()?.slice(0, 19) ?? "";

const squaresAlong = (vectors, q) => vectors.reduce((sum, vector) => sum + dot(vector, q) ** 2, 0);

// A number of four digits, such as a year, takes no comma.
function figure(x, digits) {
  const size = Math.abs(x), isExtreme = size >= 1e12 || (size > 0 && size < 1e-6);
  const notation = isExtreme ? "scientific" : "standard";
  return (x + 0).toLocaleString("en", { maximumSignificantDigits: isExtreme ? Math.min(digits, 4) : digits, useGrouping: size >= 1e4, notation });
}

// Round to the place of the second digit of an error.
function withinError(x, error) {
  if (!(error > 1e-9 * Math.abs(x) && error < Infinity)) return figure(x, error < Infinity ? 9 : 3);
  const step = 10 ** (Math.floor(Math.log10(error)) - 1);
  return Math.abs(x) < step ? figure(x, 1) : figure(Math.round(x / step) * step, 12);
}

function interpolated(xs, ys, x) {
  const next = xs.findIndex((each) => each > x);
  if (next <= 0) return ys.at(next);
  return ys[next - 1] + ((ys[next] - ys[next - 1]) * (x - xs[next - 1])) / (xs[next] - xs[next - 1]);
}

function levelOf(category, row, labels) {
  const { name, lower, subject, breaks, bins } = model.categories[category];
  if (!bins) return lower ? labels.get(name).toLowerCase() : labels.get(name);
  const x = value(subject, row);
  return Number.isNaN(x) ? "(missing)" : bins[breaks.filter((end) => end < x).length];
}

// The shifted model columns of a row.
function modelRow(row, labels) {
  const parts = model.parts.map(({ tree, fill }) => (fill !== null && hasGap(tree, row) ? fill : value(tree, row, model.splines)));
  return model.columns.map(({ part, cell, shift }) => {
    const inside = cell.every(([category, level]) => levelOf(category, row, labels) === level);
    return (part === null ? 1 : parts[part]) * inside - shift;
  });
}

function margin(x) {
  const { inverse, matrix, heavy, blind, variance, critical, weighted } = model.interval;
  const q = inverse.map((row) => dot(row, x));
  if (squaresAlong(blind, q) > 1e-14 * dot(q, q)) return NaN;
  const ofMean = matrix ? quadratic(matrix, q) + squaresAlong(heavy, q) : variance * dot(q, q);
  return critical * Math.sqrt(weighted ? ofMean : ofMean + variance);
}

function update() {
  const row = new Map(), labels = new Map(), warnings = [];
  for (const { name, kind, field } of model.inputs) {
    labels.set(name, field.value);
    const text = field.value.replace(" ", "T");
    row.set(name, kind === "date" ? Date.parse(text.length > 10 ? text + "Z" : text) / DAY : parseFloat(text));
  }
  for (const input of model.inputs.filter((each) => each.relation !== null)) {
    row.set(input.name, 0);
    row.set(input.name, -dot(model.relations[input.relation].multiples, modelRow(row, labels)));
    const worked = Number(row.get(input.name).toFixed(8));
    input.field.value = Number.isNaN(worked) ? "" : input.kind === "date" ? stamp(worked).slice(0, input.width) : worked;
  }
  const empty = [];
  for (const { name, label, kind, range, field } of model.inputs.filter((each) => each.range)) {
    const slack = 1e-9 * (range[1] - range[0]);
    const ends = range.map((end) => (kind === "date" ? stamp(end).slice(0, 10) : figure(end, 7)));
    if (Number.isNaN(row.get(name)) && !field.disabled) empty.push(label);
    if (row.get(name) < range[0] - slack || row.get(name) > range[1] + slack)
      warnings.push(`${label} is outside its training range, ${ends.join(" to ")}.`);
  }

  const x = modelRow(row, labels);
  const broken = model.relations.find(({ multiples, tolerance }) => Math.abs(dot(multiples, x)) > tolerance);
  const isInEmptyBin = Object.entries(model.categories).some(
    ([category, { bins }]) => bins && !model.levels[category].includes(levelOf(category, row, labels)),
  );
  const offset = model.offset === null ? 0 : value(model.parts[model.offset].tree, row);
  const sum = broken || isInEmptyBin ? NaN : model.shift + offset + dot(model.slopes, x);
  const fitted = model.limits ? Math.min(Math.max(sum, model.limits[0]), model.limits[1]) : sum;
  if (Math.abs(fitted - sum) > 0) warnings.unshift("The terms add up to more or less than is plausible, so a limit stands in.");
  const spread = model.interval ? margin(x) : NaN;
  const [bins, ...margins] = model.calibrated ?? [];
  const gaps = bins ? margins.map((each) => interpolated(bins, each, fitted)) : [-spread, spread];
  const undone = (tree, gap) => within(value(tree, new Map([["fitted", fitted + gap]])), Infinity);
  const [least, most] = model.bounds;
  let [prediction, lower, upper] = [model.lift, ...gaps].map((gap) => undone(model.undo, gap));
  if (model.limits) lower = Math.max(lower, Math.min(least ?? -Infinity, prediction));
  if (model.limits) upper = Math.min(upper, Math.max(most ?? Infinity, prediction));
  const mean = model.mean ? undone(model.mean, 0) : NaN;
  const isKnown = !Number.isNaN(prediction), hasLimits = !Number.isNaN(lower + upper);

  if (least !== null && prediction < least) warnings.unshift(`No training row was below ${least}.`);
  if (most !== null && prediction > most) warnings.unshift(`No training row was above ${most}.`);
  if (empty.length && isKnown) warnings.unshift(`${empty.join(", ")}: empty, so treated as missing. The training ${model.standIn} stands in.`);
  else if (empty.length) warnings.unshift(`Enter a value for ${empty.join(", ")}.`);
  else if (broken) warnings.unshift(`The training rows do not determine this combination (${broken.name}).`);
  else if (!isKnown) warnings.unshift("A value is too far out, or outside what the formula allows.");

  const error = prediction - undone(model.undo, model.lift - (Number.isNaN(spread) ? model.miss : spread / model.interval.critical));
  const shown = (number) => withinError(number, error);
  const covers = model.interval?.weighted ? `confidence interval of the ${model.interval.of}` : "of such rows";
  Object.assign(element("prediction").dataset, { prediction, lower, upper, mean });
  element("prediction").textContent = isKnown ? shown(prediction) : "none";
  element("interval").textContent = hasLimits ? `${model.level} ${covers}: ${shown(lower)} to ${shown(upper)}` : isKnown ? "(no interval)" : "";
  element("mean").textContent = Number.isNaN(mean) ? "" : `(median ${shown(prediction)}, mean ${shown(mean)})`;
  element("warning").textContent = warnings.join(" ");
}

function reset() {
  for (const { field, start } of model.inputs) field.value = start;
  update();
}

model.inputs.forEach((input, i) => {
  const field = (input.field = document.createElement(input.levels.length ? "select" : "input"));
  input.levels.forEach((level) => field.add(new Option(level, level)));
  if (input.levels.length) field.value = input.value;
  else if (input.kind !== "date") Object.assign(field, { type: "number", step: "any", value: input.value });
  else {
    input.width = [input.value, ...input.range].every(Number.isInteger) ? 10 : 19;
    Object.assign(field, { type: input.width === 10 ? "date" : "datetime-local", step: 1, value: stamp(input.value).slice(0, input.width) });
  }
  Object.assign(field, { name: input.name, disabled: input.relation !== null, autocomplete: "off", oninput: update });
  input.start = field.value;
  const label = document.createElement("label");
  label.append(input.label + (field.disabled ? " (follows from others)" : ""), field);
  element(i < 10 ? "leading" : "others").append(label);
});
element("more").hidden = model.inputs.length <= 10;
element("reset").onclick = reset;
// A browser that restores the fields, after Back or a reload, sends no input event.
addEventListener("pageshow", () => setTimeout(update));
update();
