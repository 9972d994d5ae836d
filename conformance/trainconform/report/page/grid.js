// The table is one tab stop, and the arrow keys move inside it.
const grid = document.querySelector("[role=grid]");
const PAGE_ROWS = 10;
let tabStop = null;

/** The buttons that the filters leave, row by row. */
function shownButtons() {
  const rows = [...grid.rows].map((row) => [...row.querySelectorAll("button")]);
  return rows.map((row) => row.filter((button) => !button.closest("[hidden]"))).filter((row) => row.length);
}

function moveTabStop(button) {
  if (tabStop) tabStop.tabIndex = -1;
  tabStop = button;
  tabStop.tabIndex = 0;
}

function keepTabStopShown() {
  if (!tabStop || tabStop.closest("[hidden]")) moveTabStop(shownButtons()[0][0]);
}

grid.addEventListener("keydown", (event) => {
  if (event.altKey || event.metaKey || event.shiftKey) return;
  const rows = shownButtons();
  const row = rows.findIndex((buttons) => buttons.includes(event.target));
  if (row < 0) return;
  const column = rows[row].indexOf(event.target);
  const target = {
    ArrowUp: [row - 1, column],
    ArrowDown: [row + 1, column],
    ArrowLeft: [row, column - 1],
    ArrowRight: [row, column + 1],
    PageUp: [row - PAGE_ROWS, column],
    PageDown: [row + PAGE_ROWS, column],
    Home: [event.ctrlKey ? 0 : row, 0],
    End: [event.ctrlKey ? Infinity : row, Infinity],
  }[event.key];
  if (!target) return;
  event.preventDefault();
  const nearest = (items, index) => items[Math.max(0, Math.min(index, items.length - 1))];
  nearest(nearest(rows, target[0]), target[1]).focus({ preventScroll: true });
});

/** The browser's own scrolling would leave it under the first row or column. */
function scrollToShow(button) {
  const corner = grid.tHead.rows[0].cells[0].getBoundingClientRect();
  const cell = button.parentElement;
  const isHeader = cell.tagName === "TH";
  cell.style.scrollMarginTop = `${isHeader ? 0 : corner.height + 2}px`;
  cell.style.scrollMarginLeft = `${corner.width + 2}px`;
  cell.scrollIntoView({ block: "nearest", inline: "nearest" });
}

grid.addEventListener("focusin", (event) => {
  if (!event.target.matches("button")) return;
  moveTabStop(event.target);
  // Not for the mouse: the cell would move away before the click ends.
  if (!grid.matches(":active")) scrollToShow(event.target);
});
