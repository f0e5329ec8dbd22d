"use strict";
const table = document.getElementById("class-table");
const filter = document.getElementById("filter");
const more = document.getElementById("more");
const page = Number(table.dataset.page);
const rows = [...table.tBodies[0].rows];
const names = [];
for (const row of rows) names[row.dataset.n] = row.cells[0].textContent;
let limit = page;

// Only the rows on show stay in the document, so that 20,000 classes sort at once.
function show() {
  const wanted = filter?.value.trim().normalize().toLowerCase();
  const has = (element) => element.textContent.toLowerCase().includes(wanted);
  const isTakenFor = (row) => !has(row.cells[0]) && [...row.querySelectorAll("bdi")].some(has);
  const found = wanted ? [...rows.filter((row) => has(row.cells[0])), ...rows.filter(isTakenFor)] : rows;
  const shown = found.slice(0, limit);
  for (const row of shown) row.hidden = false;
  table.tBodies[0].replaceChildren(...shown);
  more.hidden = rows.length <= page;
  more.firstElementChild.hidden = shown.length === found.length;
  more.lastElementChild.textContent = `${shown.length.toLocaleString("en")} of ${found.length.toLocaleString("en")}`;
}

function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const key = (row) => parseFloat(heading.cellIndex ? row.cells[heading.cellIndex].textContent : row.dataset.n);
  const keys = new Map(rows.map((row) => [row, isNaN(key(row)) ? Infinity : sign * key(row)]));
  rows.sort((a, b) => keys.get(a) - keys.get(b));
  show();
}

for (const button of table.tHead.querySelectorAll("button")) button.onclick = () => sortBy(button.parentElement);
more.firstElementChild.onclick = () => ((limit *= 4), show());
filter?.addEventListener("input", show);
show();

document.getElementById("overview")?.addEventListener("pointermove", ({ target, offsetX, offsetY }) => {
  const step = Number(target.dataset.classesASquare);
  const classesAt = (offset) => {
    const square = Math.floor((offset / target.clientWidth) * target.naturalWidth);
    const first = Math.max(0, Math.min(square, target.naturalWidth - 1)) * step;
    return step > 1 ? `${names[first]} … ${names[Math.min(first + step, names.length) - 1]}` : names[first];
  };
  document.getElementById("pointed-at").value = `Label: ${classesAt(offsetY)}\nPredicted: ${classesAt(offsetX)}`;
});
