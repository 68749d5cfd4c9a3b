// Wires the page together: the state, asking, and what it cost.

import { addQuestion, checkQuestions, clearAnswers, readDrafts, readQuestions, showAnswers, showProblem } from "./questions.js";
import { curl, python, send } from "./request.js";
import { readScreenshot } from "./screenshot.js";
import { keepQuestions, keptQuestions } from "./storage.js";

const $ = (id) => document.getElementById(id);
const form = $("playground");
const { kind, language } = form.elements;
let image = null;
let reading = Promise.resolve();
let asking = new AbortController();
let clock = null; // it runs while a request does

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

const seconds = (milliseconds) => `${(milliseconds / 1000).toFixed(1)} s`;

function showCost(milliseconds, { input_tokens: all, x_computed_tokens: computed, x_cached_tokens: cached }) {
  $("time").textContent = milliseconds < 1000 ? `${Math.round(milliseconds)} ms` : seconds(milliseconds);
  for (const [id, tokens] of Object.entries({ computed, cached, shared: all - computed - cached })) {
    $(id).textContent = tokens.toLocaleString("en");
  }
}

// While a request runs, Ask is Cancel and the time counts up.
function showBusy(busy) {
  const start = performance.now();
  clearInterval(clock);
  clock = busy ? setInterval(() => ($("time").textContent = seconds(performance.now() - start)), 100) : null;
  $("time").textContent = "–";
  $("time-name").textContent = busy ? "so far" : "round trip";
  $("cost").ariaBusy = String(busy);
  $("ask").textContent = busy ? "Cancel" : "Ask";
  $("ask").classList.toggle("cancel", busy);
}

// An answer belongs to one request: any edit takes it away, and gives up the one that is on its way.
function reset() {
  asking.abort();
  showBusy(false);
  showError("");
  clearAnswers();
  for (const figure of $("cost").querySelectorAll("dd")) figure.textContent = "–";
  $("screenshot").hidden = $("thumbnail").hidden = kind.value !== "screenshot";
  $("text").hidden = kind.value !== "text";
  showCode();
}

function askForKey() {
  $("key-field").hidden = false;
  showCode();
}

async function ask() {
  await reading;
  if ($("ask").disabled) return;
  reset();
  if (request().text?.trim() === "") {
    showError("Write the text to decide about, or switch to Screenshot.");
    return $("text").focus();
  }
  if (!checkQuestions()) return;
  showBusy(true);
  const { signal } = (asking = new AbortController());
  const start = performance.now();
  try {
    const response = await send(request(), $("key").value.trim(), signal);
    if (signal.aborted) return;
    showBusy(false);
    showCost(performance.now() - start, response.usage);
    showAnswers(response.answers);
    $("model").textContent = response.model;
  } catch (error) {
    if (signal.aborted) return;
    showBusy(false);
    if (error.question) showProblem(error.question, error.message);
    else showError(error.message);
    if (error.needsKey) {
      askForKey();
      $("key").focus();
    }
  }
}

// Files are read one after another, so that the last one given is the one that stays. A bad one changes nothing.
function useImage(file) {
  if (file) reading = reading.then(() => readScreenshot(file)).then(showImage, (error) => showError(error.message));
}

function showImage(file) {
  image = file;
  URL.revokeObjectURL($("preview").src);
  $("preview").src = $("thumbnail").firstChild.src = $("save").href = URL.createObjectURL(file);
  $("save").download = file.name;
  $("save").textContent = `Save ${file.name}`;
  kind.value = "screenshot";
  reset();
}

async function openExample() {
  const { screens, questions } = await (await fetch("static/example.json")).json();
  const nextScreen = async () => {
    screens.push(screens.shift());
    const name = screens.at(-1);
    return new File([await (await fetch(`static/${name}`)).blob()], name);
  };
  $("sample").addEventListener("click", () => nextScreen().then(useImage, () => showError("The server did not answer.")));
  useImage(await nextScreen());
  await reading;
  (keptQuestions() ?? questions).forEach((question) => addQuestion(question));
}

function showNotice(text) {
  $("notice").textContent = text;
  $("notice").hidden = !text;
}

// The server shows this page from its first moment, and a large model may take minutes to download and load.
async function waitForModel() {
  for (;;) {
    const response = await fetch("health").catch(() => null);
    const health = await response?.json().catch(() => null);
    if (response?.ok && health) return health;
    const loading = health?.status === "loading";
    $("model").textContent = loading ? "loading…" : "connecting…";
    const trouble = health?.detail?.message ?? "The server does not answer. Is onelook serve still running?";
    showNotice(loading ? "The model is loading. You can write questions now, and ask when it is ready." : trouble);
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

async function meetServer() {
  const { model, x_notice: notice } = await waitForModel();
  if ((await fetch("v1/models")).status === 401) askForKey();
  $("ask").disabled = false;
  $("model").textContent = model;
  showNotice(notice);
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
$("questions").addEventListener("input", () => keepQuestions(readDrafts()));
$("ask").addEventListener("click", (event) => {
  if (clock === null) return;
  event.preventDefault();
  if (event.detail <= 1) reset(); // a double click on Ask is not a change of mind
});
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
