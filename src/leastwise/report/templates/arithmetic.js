// The value of a tree from report/panel.py on a Map of columns. FUNCTIONS comes from formula/functions.py.
const within = (x, limit) => (Number.isFinite(x) && Math.abs(x) <= limit ? x : NaN);

function piece({ low, width, starts, cubics }, which, x) {
  const t = (x - low) / width, stretch = Math.max(starts.findLastIndex((start) => start <= t), 0);
  return cubics[which][stretch].reduce((sum, coefficient) => sum * (t - starts[stretch]) + coefficient);
}

function value(tree, row, splines) {
  if ("column" in tree) return Number.isNaN(row.get(tree.column)) ? (tree.median ?? NaN) : row.get(tree.column);
  if ("number" in tree) return tree.number;
  if ("spline" in tree) return piece(splines[tree.spline], tree.piece, value(tree.args[0], row));
  const { limit, value: compute } = FUNCTIONS[tree.call];
  const args = tree.args.map((arg) => within(value(arg, row, splines), limit));
  return within(compute(...args, ...tree.learnt), Infinity);
}

function hasGap(tree, row) {
  if ("column" in tree) return Number.isNaN(row.get(tree.column));
  return "args" in tree && tree.args.some((arg) => hasGap(arg, row));
}
