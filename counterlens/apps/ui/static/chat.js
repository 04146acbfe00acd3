// Connects the chat page's controls to the conversation.
import { Conversation } from "./conversation.js";
import { parseElement, patchNode } from "./dom.js";

const WEIGHT_DEBOUNCE_MS = 250;

const getElement = (id) => document.getElementById(id);
const composer = getElement("composer");
const turnList = getElement("turns");
const fileInput = getElement("file-input");
const { question: questionField, method: methodField, rationaleKind: rationaleKindField } = composer.elements;
const wideScreenQuery = matchMedia("(width > 760px)");

const cards = new Map(); // By turn ID.
const attachments = new Map(); // From a list item to the promise of its upload, which is null if it failed.
let isSubmitting = false;
let weightTimer;

const conversation = new Conversation({
  onUpdate: applyUpdate,
  onConnectionChange: (isConnected) => (getElement("connection-status").hidden = isConnected),
});

function showMessage(text) {
  getElement("message").textContent = text;
  getElement("message").hidden = !text;
}

/** Await `promise`. If it rejects, show the error and return null. */
async function reportErrors(promise) {
  try {
    return await promise;
  } catch (error) {
    if (error.status === 0 || error.status === 404) conversation.subscribe();
    if (error.status !== 0) showMessage(error.message);
    return null;
  }
}

// Cards

function applyUpdate({ turnIds, cards: cardHtml, isRunning }) {
  let addedCard;
  for (const [turnId, html] of Object.entries(cardHtml)) {
    const card = parseElement(html);
    if (cards.has(turnId)) {
      patchNode(cards.get(turnId), card);
    } else {
      cards.set(turnId, card);
      turnList.append(card);
      addedCard = card;
    }
  }
  for (const [turnId, card] of cards) {
    if (cards.size > Number(turnList.dataset.maxTurns)) {
      card.remove();
      cards.delete(turnId);
    } else if (!turnIds.includes(turnId) && !card.classList.contains("is-stale")) {
      markCardStale(card);
    }
  }
  getElement("welcome").hidden = cards.size > 0;
  getElement("stop").hidden = !isRunning;
  openDetailsOnWideScreens();
  if (addedCard) scrollToCard(addedCard);
}

function markCardStale(card) {
  card.classList.add("is-stale");
  card.classList.toggle("is-interrupted", card.ariaBusy === "true");
  card.ariaBusy = "false";
  for (const field of card.querySelectorAll("textarea")) field.readOnly = true;
  showMessage("The server no longer has this conversation. The next question will not see the earlier answers.");
}

async function scrollToCard(card) {
  card.scrollIntoView();
  await Promise.allSettled([...turnList.querySelectorAll(".figure img")].map((image) => image.decode()));
  card.scrollIntoView(); // The images have changed the layout.
}

function openDetailsOnWideScreens() {
  if (!wideScreenQuery.matches) return;
  for (const details of turnList.querySelectorAll("[data-open-on-wide-screens]")) details.open = true;
}

async function redoAnswer(card, changes = {}) {
  showMessage("");
  const rationale = card.querySelector("textarea.rationale").value;
  await reportErrors(conversation.redoAnswer(card.dataset.url, { rationale, ...changes }));
  card.querySelector(".outcome").scrollIntoView({ block: "nearest" });
}

function resetWeight(card) {
  for (const field of card.querySelectorAll("[name=weight]")) field.value = field.defaultValue;
  redoAnswer(card, { rationale_weight: null });
}

turnList.addEventListener("click", ({ target }) => {
  const card = target.closest(".turn");
  const action = target.closest("[data-action]")?.dataset.action;
  if (action === "redo") redoAnswer(card);
  if (action === "reset-weight") resetWeight(card);
  if (action === "retry") askQuestion(card.querySelector(".question").textContent, []);
});

turnList.addEventListener("keydown", (event) => {
  const isSubmitShortcut = event.key === "Enter" && (event.ctrlKey || event.metaKey);
  if (isSubmitShortcut && event.target.name === "rationale") redoAnswer(event.target.closest(".turn"));
});

turnList.addEventListener("input", ({ target }) => {
  if (target.type === "range") target.parentElement.querySelector("[type=number]").value = target.value;
});

turnList.addEventListener("change", ({ target }) => {
  if (target.name !== "weight") return;
  const card = target.closest(".turn");
  clearTimeout(weightTimer);
  if (target.value === "") {
    resetWeight(card);
  } else if (target.reportValidity()) {
    const changes = { rationale_weight: target.valueAsNumber };
    weightTimer = setTimeout(() => redoAnswer(card, changes), WEIGHT_DEBOUNCE_MS);
  }
});

// Attachments

function attachFiles(files) {
  showMessage("");
  for (const file of files) {
    const item = getElement("attachment-template").content.firstElementChild.cloneNode(true);
    item.ariaBusy = "true";
    item.querySelector("span").textContent = file.name;
    item.querySelector("button").addEventListener("click", () => removeAttachment(item));
    getElement("attachments").append(item);
    attachments.set(item, uploadAttachment(item, file));
  }
  questionField.focus();
}

async function uploadAttachment(item, file) {
  const upload = await reportErrors(uploadFile(file));
  if (upload) {
    item.ariaBusy = "false";
    item.querySelector("img").src = upload.preview;
  } else {
    removeAttachment(item);
  }
  return upload;
}

async function uploadFile(file) {
  const maxBytes = Number(composer.dataset.maxUploadBytes);
  if (file.size > maxBytes) throw new Error(`${file.name}: over the limit of ${maxBytes / 2 ** 20} MB; save a smaller copy`);
  return conversation.uploadFile(file);
}

function removeAttachment(item) {
  item.remove();
  attachments.delete(item);
}

for (const id of ["attach", "drop-area"]) getElement(id).addEventListener("click", () => fileInput.click());

fileInput.addEventListener("change", () => {
  attachFiles([...fileInput.files]);
  fileInput.value = "";
});

document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("is-dragging");
});

for (const type of ["dragleave", "drop"]) {
  document.addEventListener(type, () => document.body.classList.remove("is-dragging"));
}

for (const type of ["drop", "paste"]) {
  document.addEventListener(type, (event) => {
    const { files } = event.dataTransfer ?? event.clipboardData;
    if (files.length === 0) return;
    event.preventDefault();
    attachFiles([...files]);
  });
}

// Questions

/** Returns the turn's ID, or null if the question was refused. */
function askQuestion(question, uploads) {
  showMessage("");
  const settings = { method: methodField.value, rationale_kind: rationaleKindField.value || null };
  return reportErrors(conversation.askQuestion(question, uploads, settings));
}

/** The question and its attachments stay in the composer unless the server accepts them. */
async function submitComposer() {
  const question = questionField.value;
  const items = [...attachments.keys()];
  if (!question.trim() && items.length === 0) return;
  const uploads = await Promise.all(attachments.values());
  if (uploads.includes(null) || !(await askQuestion(question, uploads))) return;
  items.forEach(removeAttachment);
  if (questionField.value === question) questionField.value = "";
  if (!wideScreenQuery.matches) {
    setOptionsVisible(false);
    questionField.blur(); // Closes the on-screen keyboard, which would cover the answer.
  }
}

composer.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (isSubmitting) return;
  isSubmitting = true;
  await submitComposer();
  isSubmitting = false;
});

questionField.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});

getElement("stop").addEventListener("click", () => reportErrors(conversation.cancelRuns()));

getElement("new-conversation").addEventListener("click", () => {
  cards.clear();
  turnList.replaceChildren();
  showMessage("");
  reportErrors(conversation.reset());
});

// Options

function setOptionsVisible(isVisible) {
  getElement("options").hidden = !isVisible;
  getElement("toggle-options").ariaExpanded = String(isVisible);
}

function showSelectedMethod() {
  getElement("toggle-options").textContent = methodField.value;
  getElement("method-description").textContent = methodField.selectedOptions[0].dataset.description;
}

getElement("toggle-options").addEventListener("click", () => setOptionsVisible(getElement("options").hidden));
methodField.addEventListener("change", showSelectedMethod);

// Examples

async function fetchExampleFile(image) {
  const response = await fetch(image.src);
  return new File([await response.blob()], image.src.split("/").at(-1));
}

async function runExample(example, question) {
  for (const image of example.querySelectorAll("img")) {
    await askQuestion(question, [await uploadFile(await fetchExampleFile(image))]);
  }
}

for (const example of document.querySelectorAll(".example")) {
  example.addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    const image = button?.querySelector("img");
    if (image) reportErrors(fetchExampleFile(image).then((file) => attachFiles([file])));
    else if (button) reportErrors(runExample(example, button.textContent));
  });
}

wideScreenQuery.addEventListener("change", openDetailsOnWideScreens);
showSelectedMethod();
conversation.subscribe();
if (wideScreenQuery.matches) questionField.focus();
