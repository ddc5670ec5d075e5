// The table of results. Only one page of rows is ever in the document, which keeps any number of them quick.
// Users' text reaches the page through textContent alone.
const PAGE_ROWS = 100;
const { columns, rows, pictures } = JSON.parse(document.getElementById("data").textContent);
const [filter, place, previous, next] = ["filter", "place", "previous", "next"].map((id) => document.getElementById(id));
const [head, body] = ["thead tr", "tbody"].map((part) => document.querySelector(`#results ${part}`));
const compareText = new Intl.Collator("en", { numeric: true }).compare;
const formats = {
  whole: (value) => value.toLocaleString("en"),
  significant: (value) => value.toLocaleString("en", value < 1000 ? { minimumSignificantDigits: 3, maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 }),
  ratio: (value) => `${formats.significant(value)}×`,
  share: (value) => value.toFixed(value > 0.999 ? 6 : 3),
  percent: (value) => `${Math.round(100 * value)}%`,
  tiny: (value) => value.toExponential(1),
};
let shown = rows;
let page = 0;

for (const row of rows) row.text = [row.mask, ...row.cells].filter((cell) => typeof cell === "string").join(" ").toLowerCase();

function draw() {
  const first = page * PAGE_ROWS;
  const visible = shown.slice(first, first + PAGE_ROWS);
  body.replaceChildren();
  for (const row of visible) {
    const line = Object.assign(body.insertRow(), { className: row.kind });
    const picture = Object.assign(line.insertCell(), { className: "picture" });
    if (pictures[row.picture]) picture.append(Object.assign(new Image(), { src: pictures[row.picture], alt: "" }));
    row.cells.forEach((value, index) => {
      const { format, style } = columns[index];
      const textContent = value === null ? "" : format ? formats[format](value) : value;
      const cell = Object.assign(line.insertCell(), { className: style, textContent });
      if (style === "mask") cell.title = row.mask;
      if (style.endsWith("time")) cell.dataset.mark = row.mark;
    });
  }
  place.textContent = shown.length ? `${first + 1}–${first + visible.length} of ${formats.whole(shown.length)}` : "no match";
  previous.disabled = page === 0;
  next.disabled = first + PAGE_ROWS >= shown.length;
}

function select() {
  const words = filter.value.toLowerCase().split(/\s+/);
  shown = rows.filter((row) => words.every((word) => row.text.includes(word)));
  page = 0;
  draw();
}

function sortBy(index, header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of head.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const compare = columns[index].format ? (a, b) => a - b : compareText;
  rows.sort(({ cells: { [index]: a } }, { cells: { [index]: b } }) =>
    a === null || b === null ? (a === null) - (b === null) : sign * compare(a, b));
  select();
}

columns.forEach(({ title, style }, index) => {
  const header = head.appendChild(Object.assign(document.createElement("th"), { className: style }));
  header.append(Object.assign(document.createElement("button"), { textContent: title }));
  header.onclick = () => sortBy(index, header);
});
filter.oninput = select;
previous.onclick = () => { page -= 1; draw(); };
next.onclick = () => { page += 1; draw(); };
draw();
