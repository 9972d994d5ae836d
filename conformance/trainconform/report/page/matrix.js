"use strict";
const filters = document.querySelector("header form");
const dialog = document.querySelector("dialog");

function applyFilters() {
  const chosen = new FormData(filters);
  const [levels, outcomes] = [chosen.getAll("level"), chosen.getAll("outcome")];
  const rows = [...document.querySelectorAll("tr[data-level]")];
  for (const row of rows) {
    const hasOutcome = [...row.cells].some((cell) => outcomes.includes(cell.dataset.outcome));
    row.hidden = !(hasOutcome && levels.includes(row.dataset.level));
  }
  for (const area of document.querySelectorAll("tbody")) {
    area.hidden = !area.querySelector("tr[data-level]:not([hidden])");
  }
  filters.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} clauses`;
}

function openCell(cell) {
  const parts = [cell.querySelector("template.detail"), document.getElementById(`set-up-${cell.cellIndex - 1}`)];
  dialog.querySelector("article").replaceChildren(...parts.map((part) => part.content.cloneNode(true)));
  dialog.showModal();
  dialog.scrollTop = 0;
}

filters.addEventListener("change", applyFilters);
// The browser may restore the boxes when it goes back to this page.
window.addEventListener("pageshow", applyFilters);
document.querySelector("table").addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button) openCell(button.parentElement);
});
dialog.addEventListener("click", (event) => {
  if (event.target === dialog) dialog.close();
});
