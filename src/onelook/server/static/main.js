// Wires the page together: the state, asking, and what it cost.

import { addQuestion, clearAnswers, readQuestions, showAnswers } from "./questions.js";
import { curl, fileName, python, send } from "./request.js";

const $ = (id) => document.getElementById(id);
const form = $("playground");
const { kind, language } = form.elements;
let image = null;
let asking = new AbortController();

function request() {
  const state = kind.value === "screenshot" && image ? { image } : { text: $("text").value };
  return { ...state, questions: readQuestions() };
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

function showCode() {
  $("snippet").textContent = { curl, python }[language.value](request(), !$("key-field").hidden);
  $("save").hidden = !request().image;
  $("copy").textContent = "Copy";
}

function showCost(milliseconds, { input_tokens: all, x_computed_tokens: computed, x_cached_tokens: cached }) {
  $("time").textContent = milliseconds < 1000 ? `${Math.round(milliseconds)} ms` : `${(milliseconds / 1000).toFixed(1)} s`;
  for (const [id, tokens] of Object.entries({ computed, cached, shared: all - computed - cached })) {
    $(id).textContent = tokens.toLocaleString("en");
  }
}

function showBusy(busy) {
  $("ask").ariaBusy = String(busy);
  $("ask").textContent = busy ? "…" : "Ask";
}

// An answer belongs to one request: any edit takes it away, and gives up the one that is on its way.
function reset() {
  asking.abort();
  showBusy(false);
  showError("");
  clearAnswers();
  for (const figure of $("cost").querySelectorAll("dd")) figure.textContent = "–";
  $("screenshot").hidden = kind.value !== "screenshot";
  $("text").hidden = kind.value !== "text";
  showCode();
}

function askForKey() {
  $("key-field").hidden = false;
  showCode();
}

async function ask() {
  reset();
  showBusy(true);
  const { signal } = (asking = new AbortController());
  const start = performance.now();
  try {
    const response = await send(request(), $("key").value.trim(), signal);
    if (signal.aborted) return;
    showCost(performance.now() - start, response.usage);
    showAnswers(response.answers);
    $("model").textContent = response.model;
  } catch (error) {
    if (signal.aborted) return;
    showError(error.message);
    if (error.status === 401) {
      askForKey();
      $("key").focus();
    }
  }
  showBusy(false);
}

function useImage(file) {
  if (!file) return;
  image = file;
  URL.revokeObjectURL($("preview").src);
  $("preview").src = $("save").href = URL.createObjectURL(file);
  $("save").download = fileName(file);
  $("save").textContent = `Save ${fileName(file)}`;
  kind.value = "screenshot";
  reset();
}

async function openExample() {
  const { screens, questions } = await (await fetch("static/example.json")).json();
  const nextScreen = async () => {
    screens.push(screens.shift());
    const name = screens.at(-1);
    return new File([await (await fetch(`static/${name}`)).blob()], name, { type: "image/png" });
  };
  $("sample").addEventListener("click", () => nextScreen().then(useImage, (error) => showError(error.message)));
  useImage(await nextScreen());
  questions.forEach((question) => addQuestion(question));
}

async function meetServer() {
  if ((await fetch("v1/models")).status === 401) askForKey();
  const { model, x_notice: notice } = await (await fetch("health")).json();
  $("model").textContent = model;
  $("notice").textContent = notice;
  $("notice").hidden = !notice;
}

async function copy() {
  getSelection().selectAllChildren($("snippet"));
  try {
    await navigator.clipboard.writeText($("snippet").textContent);
    getSelection().removeAllRanges();
    $("copy").textContent = "Copied";
  } catch {
    $("copy").textContent = "Press Ctrl+C"; // over plain HTTP, only localhost may write to the clipboard
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  ask();
});
form.addEventListener("input", ({ target }) => (target.name === "language" ? showCode() : reset()));
$("add-question").addEventListener("click", () => addQuestion().querySelector(".instructions").focus());
$("copy").addEventListener("click", copy);
$("pick").addEventListener("click", () => $("file").click());
$("file").addEventListener("change", ({ target }) => {
  useImage(target.files[0]);
  target.value = ""; // so that the same file can be picked again
});
addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  form.requestSubmit();
});
addEventListener("paste", ({ clipboardData, target }) => {
  // Spreadsheets copy a picture along with their text. In a field, the text is what is meant.
  const typing = target.matches("textarea, input:not([type=radio])") && clipboardData.getData("text/plain");
  if (!typing) useImage(clipboardData.files[0]);
});
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") useImage(event.dataTransfer.files[0]);
  });
}

Promise.all([openExample(), meetServer()]).catch((error) => showError(`The page could not start: ${error.message}`));
