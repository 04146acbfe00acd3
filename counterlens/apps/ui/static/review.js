// The review page: keyboard navigation, and saving each decision.
import { parseElement, patchNode } from "./dom.js";
import { sendRequest } from "./http.js";

const PAGE_SIZE = 40;
const PREFETCH_DISTANCE = 10; // More rows are loaded when the focus is this close to the last one.

const getElement = (id) => document.getElementById(id);
const cellList = getElement("cells");
const unloadedIndexes = cellList.dataset.order.split(",").filter(Boolean);
const failedRows = new Set();
let isLoading = false;
let pendingSaveCount = 0;
let saveQueue = Promise.resolve(); // Saves run in order, so that the last decision on a cell is the one that is kept.
let previewedRow;

const getField = (row) => row?.querySelector("textarea");
const isEdited = (field) => field.value !== field.defaultValue;

function showMessage(text) {
  getElement("message").textContent = text;
  getElement("message").hidden = !text;
}

async function loadRows() {
  if (isLoading || unloadedIndexes.length === 0) return;
  isLoading = true;
  const query = new URLSearchParams(unloadedIndexes.slice(0, PAGE_SIZE).map((index) => ["index", index]));
  try {
    const rows = await sendRequest("GET", `cells?${query}`);
    unloadedIndexes.splice(0, rows.length);
    cellList.append(...rows.map(parseElement));
  } catch (error) {
    showMessage(error.message);
  }
  getElement("load-more").hidden = unloadedIndexes.length === 0;
  isLoading = false;
}

function focusRow(row) {
  if (!row) return;
  getField(row).focus({ preventScroll: true });
  getField(row).select();
  row.scrollIntoView({ block: "nearest" });
}

async function showPreview(row) {
  if (row === previewedRow) return;
  previewedRow = row;
  const preview = await sendRequest("GET", `cells/${row.dataset.index}/figure`).then(parseElement, (error) =>
    Object.assign(document.createElement("p"), { className: "notice error", textContent: error.message }),
  );
  if (row === previewedRow) getElement("preview").replaceChildren(preview);
}

/** Move on at once and save in the background, so that the next keystrokes reach the next cell. */
function submitRow(row) {
  const field = getField(row);
  const correction = isEdited(field) ? field.value : null;
  pendingSaveCount += 1;
  saveQueue = saveQueue.then(() => saveRow(row, correction));
  focusRow(row.nextElementSibling);
}

async function saveRow(row, correction) {
  try {
    const body = { session_id: cellList.dataset.sessionId, correction };
    const result = await sendRequest("PUT", `cells/${row.dataset.index}`, body);
    patchNode(row, parseElement(result.row));
    if (getField(row).value === correction) getField(row).value = getField(row).defaultValue;
    getElement("reviewed-count").textContent = result.reviewedCount;
    getElement("progress").value = result.reviewedCount;
    setRowError(row, "");
  } catch (error) {
    setRowError(row, error.message);
  }
  pendingSaveCount -= 1;
}

function setRowError(row, message) {
  Object.assign(row.querySelector(".error"), { textContent: message, hidden: !message });
  if (message) failedRows.add(row);
  else failedRows.delete(row);
  const cellNames = [...failedRows].map(
    (failedRow) => `${failedRow.querySelector(".field").textContent} of ${failedRow.querySelector(".image-name").textContent}`,
  );
  showMessage(cellNames.length ? `Not saved: ${cellNames.join(", ")}` : "");
}

/** In a value of several lines, the arrow keys move the caret once the value is no longer selected. */
function canLeaveWithArrowKeys(field) {
  const isSingleLine = field.scrollHeight < 2 * parseFloat(getComputedStyle(field).lineHeight);
  return isSingleLine || field.selectionEnd - field.selectionStart === field.value.length;
}

cellList.addEventListener("keydown", (event) => {
  const row = event.target.closest(".cell");
  const field = getField(row);
  if (event.target !== field || event.isComposing || event.shiftKey) return;
  if (event.key === "Enter") {
    if (!event.repeat) submitRow(row); // A held key must not accept cells that nobody has looked at.
  } else if (event.key === "Escape") {
    field.value = field.defaultValue;
    field.select();
    setRowError(row, "");
  } else if (["ArrowUp", "ArrowDown"].includes(event.key) && canLeaveWithArrowKeys(field)) {
    focusRow(event.key === "ArrowUp" ? row.previousElementSibling : row.nextElementSibling);
  } else {
    return;
  }
  event.preventDefault();
});

cellList.addEventListener("click", ({ target }) => {
  if (target.matches("button")) submitRow(target.closest(".cell"));
});

cellList.addEventListener("focusin", ({ target }) => {
  const row = target.closest(".cell");
  showPreview(row);
  if (row.matches(`:nth-last-child(-n + ${PREFETCH_DISTANCE})`)) loadRows();
});

getElement("load-more").addEventListener("click", loadRows);

addEventListener("beforeunload", (event) => {
  if (pendingSaveCount > 0 || failedRows.size > 0) event.preventDefault();
});

await loadRows();
focusRow(cellList.firstElementChild);
