// A sortable table. Only visible rows are created, so it can be of any length.

const ROW_HEIGHT = 32;
const SPARE_ROWS = 8;

// A column has a `title`, a `value` to sort by, and maybe `show`, `width` and `numeric`.
// A row is selectable if `itemOf` gives an item for it, and its `words` are what the search sees.
function table(rows, columns, { sortBy = 0, descending = false, itemOf = (row) => row, noun = "row" } = {}) {
  let shown = [];
  const body = html("tbody");
  const headings = columns.map((column, position) =>
    html(
      "th",
      { class: column.numeric && "numeric", style: { width: column.width ? `${column.width}px` : "auto" } },
      button(column.title, () => sortOn(position)),
    ),
  );
  const least = sum(columns, (column) => column.width ?? 110);
  const grid = html("table", { style: { "min-width": `${least}px` } }, html("thead", {}, html("tr", {}, headings)), body);
  const scroller = html("div", { class: "scroller", onscroll: draw }, grid);
  const status = html("div", { class: "status", role: "status" });
  new ResizeObserver(draw).observe(scroller);

  function sortOn(position) {
    descending = position === sortBy ? !descending : Boolean(columns[position].numeric && position);
    sortBy = position;
    scroller.scrollTop = 0;
    search();
  }

  function search() {
    const { value } = columns[sortBy];
    const sign = descending ? -1 : 1;
    const keyed = rows.filter((row) => matches(row.words)).map((row) => [value(row), row]);
    // Missing values sort last, in either direction.
    keyed.sort(([a], [b]) => (a == null) - (b == null) || sign * (a < b ? -1 : a > b ? 1 : 0));
    shown = keyed.map(([, row]) => row);
    headings.forEach((heading, position) => {
      heading.ariaSort = position !== sortBy ? "none" : descending ? "descending" : "ascending";
    });
    refill(status, shown.length < rows.length && `${whole(shown.length)} of `, plural(rows.length, noun));
    draw();
  }

  function draw() {
    const inSight = Math.ceil(scroller.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS;
    const first = clamp(Math.floor(scroller.scrollTop / ROW_HEIGHT) - SPARE_ROWS, 0, Math.max(shown.length - inSight, 0));
    const last = Math.min(first + inSight, shown.length);
    const gap = (rows) => html("tr", { class: "gap", "aria-hidden": true, style: { height: `${rows * ROW_HEIGHT}px` } });
    refill(body, gap(first), shown.slice(first, last).map(drawRow), gap(shown.length - last));
  }

  function drawRow(row) {
    const item = itemOf(row);
    const cells = columns.map(({ value, show = (x) => x, numeric }) => {
      const x = value(row);
      const tip = typeof x === "string" && x.length > 24 ? () => [head(x, 400)] : null;
      return html("td", { class: numeric && "numeric", tip }, x == null ? "–" : show(x, row));
    });
    const kind = !item ? null : item === state.selected ? "choice selected" : "choice";
    return html("tr", { class: kind, onclick: item && (() => select(item)) }, cells);
  }

  function update() {
    const position = shown.findIndex((row) => state.selected && itemOf(row) === state.selected);
    const top = position * ROW_HEIGHT;
    draw();
    if (position >= 0) scroller.scrollTop = clamp(scroller.scrollTop, top + 3 * ROW_HEIGHT - scroller.clientHeight, top);
  }

  function step(direction) {
    const choices = shown.map(itemOf).filter(Boolean);
    return choices[clamp(choices.indexOf(state.selected) + direction, 0, choices.length - 1)];
  }

  return { element: html("div", { class: "table" }, scroller, status), search, update, step };
}

// A short table, with all of its rows created.
function smallTable(titles, rows) {
  const cell = (tag, content, position) =>
    html(tag, { class: titles[position].startsWith(">") && "numeric" }, content);
  const headings = titles.map((title, position) => cell("th", title.replace(/^>/, ""), position));
  const body = rows.map((row) => html("tr", {}, row.map((content, position) => cell("td", content, position))));
  return html("table", { class: "small" }, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, body));
}
