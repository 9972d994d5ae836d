// The address holds the filters and the open cell, so that a link, a reload and Back all show the same.
const filters = document.querySelector("header form");
const dialog = document.querySelector("dialog");
const heads = [...grid.querySelectorAll("thead [data-name]")];
const rows = [...grid.querySelectorAll("[data-clause]")];
const boxesOf = (name) => [...filters.querySelectorAll(`[name=${name}]`)];
const ticked = (name) => boxesOf(name).filter((box) => box.checked).map((box) => box.value);
const headOf = (cell) => heads[cell.cellIndex - 1];
let openCell = null;

function address() {
  const state = new URLSearchParams();
  for (const name of ["backend", "area"]) {
    if (filters.elements[name].value) state.set(name, filters.elements[name].value);
  }
  if (filters.elements.failures.checked) state.set("failures", "only");
  for (const name of ["level", "outcome"]) {
    const values = ticked(name);
    if (values.length === boxesOf(name).length) continue;
    for (const value of values.length ? values : ["none"]) state.append(name, value);
  }
  if (openCell?.parentElement.dataset.clause) state.set("clause", openCell.parentElement.dataset.clause);
  if (openCell) state.set("of", headOf(openCell).dataset.name);
  return state.size ? `#${state}` : location.href.split("#")[0];
}

function remember() {
  history.pushState(null, "", address());
}

/** What the address names but the page lacks is left out. */
function restore() {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const name of ["backend", "area"]) {
    const menu = filters.elements[name];
    menu.selectedIndex = Math.max(0, [...menu.options].findIndex((each) => each.value === state.get(name)));
  }
  filters.elements.failures.checked = state.has("failures");
  for (const name of ["level", "outcome"]) {
    for (const box of boxesOf(name)) box.checked = !state.has(name) || state.getAll(name).includes(box.value);
  }
  applyFilters();
  const head = heads.find((each) => each.dataset.name === state.get("of"));
  const row = rows.find((each) => each.dataset.clause === state.get("clause"));
  show(head && state.has("clause") ? row?.cells[head.cellIndex] : head);
}

function applyFilters() {
  const { backend, area, failures } = filters.elements;
  const [levels, outcomes] = [ticked("level"), ticked("outcome")];
  for (const each of [...heads, ...document.querySelectorAll(".about")]) {
    each.hidden = Boolean(backend.value) && each.dataset.name !== backend.value;
  }
  document.body.classList.toggle("one-column", heads.filter((head) => !head.hidden).length === 1);
  const wanted = (cell) => outcomes.includes(cell.dataset.outcome) && (!failures.checked || "fails" in cell.dataset);
  for (const row of rows) {
    const cells = [...row.cells].slice(1);
    for (const cell of cells) cell.hidden = headOf(cell).hidden;
    const isInArea = !area.value || row.parentElement.dataset.area === area.value;
    row.hidden = !(isInArea && levels.includes(row.dataset.level) && cells.some((cell) => !cell.hidden && wanted(cell)));
  }
  for (const body of grid.tBodies) {
    body.hidden = !body.querySelector("[data-clause]:not([hidden])");
    body.rows[0].cells[0].colSpan = 1 + heads.filter((head) => !head.hidden).length;
  }
  const count = rows.filter((row) => !row.hidden).length;
  filters.querySelector("output").value = `${count} of ${rows.length} clauses shown`;
  document.getElementById("no-rows").hidden = count > 0;
  keepTabStopShown();
}

function show(cell) {
  if (cell === openCell) return;
  openCell = null;
  dialog.close();
  if (!cell) return;
  const parts = [cell.querySelector("template.detail"), headOf(cell).querySelector("template.set-up")];
  const article = dialog.querySelector("article");
  article.replaceChildren(...parts.map((part) => part.content.cloneNode(true)));
  // Closing the dialog gives the focus back to where it was.
  cell.querySelector("button").focus({ preventScroll: true });
  openCell = cell;
  dialog.showModal();
  article.scrollTop = 0;
}

function close() {
  show(null);
  remember();
}

filters.addEventListener("change", (event) => {
  // Who chooses a backend is asking what it fails.
  if (event.target.name === "backend") filters.elements.failures.checked = Boolean(event.target.value);
  applyFilters();
  remember();
});
grid.addEventListener("click", (event) => {
  const cell = event.target.closest("td, [data-name]");
  if (!cell) return;
  show(cell);
  remember();
});
for (const type of ["cancel", "submit"]) {
  dialog.addEventListener(type, (event) => {
    event.preventDefault();
    close();
  });
}
// The browser may close it all the same, as after a second Escape.
dialog.addEventListener("close", () => openCell && !dialog.open && close());

// Only a single click that begins and ends on the backdrop closes it, and not one that selects text.
let pressedOutside = false;
dialog.addEventListener("mousedown", (event) => (pressedOutside = event.target === dialog && event.detail === 1));
dialog.addEventListener("mouseup", (event) => pressedOutside && event.target === dialog && close());

addEventListener("popstate", restore);
restore();
