// The question editor. Each option's row is also its probability bar. The document holds all the state.

const list = document.querySelector("#questions");
const copyOf = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);
const edited = () => list.dispatchEvent(new Event("input", { bubbles: true }));
const typeOf = (card) => card.querySelector("select").value;
const rowsOf = (card) => [...card.querySelector(typeOf(card) === "noul" ? ".verdicts" : ".options").children];
const percent = (share) => `${(100 * share).toFixed(1)}%`;

export function addQuestion({ type = "choice", instructions = "", criteria = ["", ""] } = {}) {
  const card = copyOf("question");
  card.querySelector("select").value = type;
  card.querySelector(".instructions").value = instructions;
  card.querySelector(".options").append(...(Array.isArray(criteria) ? criteria : Object.keys(criteria)).map(optionRow));
  card.querySelector(".verdicts").append(...["Yes", "No"].map(verdictRow));
  card.querySelector(".top .remove").addEventListener("click", () => remove(card));
  card.querySelector(".add").addEventListener("click", () => {
    card.querySelector(".options").appendChild(optionRow("")).querySelector("textarea").focus();
    edited();
  });
  list.append(card);
  edited();
  return card;
}

function optionRow(label) {
  const row = copyOf("option");
  row.querySelector("textarea").value = label;
  row.querySelector(".remove").addEventListener("click", () => remove(row));
  return row;
}

function verdictRow(label) {
  const row = optionRow(label);
  row.querySelector("textarea").readOnly = true;
  row.querySelector(".remove").disabled = true;
  return row;
}

const removals = [];
let justRemoved = false;

// The keyboard's focus moves to a neighbour, so that it is not lost with the element.
function remove(element) {
  const { parentElement: parent, nextElementSibling: next, previousElementSibling: previous } = element;
  (next ?? previous).querySelector("textarea").focus({ preventScroll: true });
  removals.push({ element, parent, next });
  element.remove();
  justRemoved = true;
  edited();
}

function undoRemoval() {
  const { element, parent, next } = removals.pop();
  parent.insertBefore(element, next);
  element.querySelector("textarea").focus();
  edited();
}

function showRemoval() {
  const note = document.querySelector("#removed");
  note.hidden = !removals.length;
  const words = removals.at(-1)?.element.querySelector("textarea").value.trim();
  note.querySelector("span").textContent = words ? `Removed “${words}”` : "Removed";
}

// Show the parts that a card's type has.
function arrange(card) {
  const type = typeOf(card);
  const rows = [...card.querySelector(".options").children];
  card.querySelector(".options").hidden = card.querySelector(".add").hidden = type === "noul";
  card.querySelector(".verdicts").hidden = type !== "noul";
  card.querySelector(".add").textContent = type === "score" ? "+ level" : "+ option";
  card.querySelector(".top .remove").disabled = list.children.length === 1;
  for (const row of rows) row.querySelector(".remove").disabled = rows.length === 1;
}

list.addEventListener("input", () => {
  [...list.children].forEach(arrange);
  showRemoval();
});
// An option is one line that wraps, so Enter asks, as it does in a plain text field.
list.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing || event.ctrlKey || event.metaKey || !event.target.matches(".option textarea")) return;
  event.preventDefault();
  event.target.form.requestSubmit();
});
// The second click of a double click lands on whatever has moved into the removed element's place.
addEventListener(
  "click",
  (event) => {
    if (justRemoved && event.detail > 1) {
      event.stopPropagation();
      event.preventDefault();
    } else justRemoved = false;
  },
  { capture: true },
);
document.querySelector("#undo").addEventListener("click", undoRemoval);

const fieldsOf = (card) => rowsOf(card).map((row) => row.querySelector("textarea"));
const labelsOf = (card) => fieldsOf(card).map((field) => field.value.trim());
const cardsById = () => [...list.children].map((card, index) => [`q${index + 1}`, card]);

// Every card as it is typed, in the form that addQuestion takes.
export const readDrafts = () =>
  [...list.children].map((card) => ({
    type: typeOf(card),
    instructions: card.querySelector(".instructions").value,
    criteria: [...card.querySelectorAll(".options textarea")].map((field) => field.value),
  }));

// A choice's options go in a Map: an object would reorder names that look like numbers.
export function readQuestions() {
  return new Map(
    cardsById().map(([id, card]) => {
      const question = { type: typeOf(card) };
      const instructions = card.querySelector(".instructions").value.trim();
      if (instructions) question.instructions = instructions;
      if (question.type === "choice") question.criteria = new Map(labelsOf(card).map((label) => [label, null]));
      if (question.type === "score") question.criteria = labelsOf(card);
      return [id, question];
    }),
  );
}

// Whether the questions can be asked. If not, the first one at fault says why.
export function checkQuestions() {
  return cardsById().every(([id, card]) => {
    const problem = problemOf(card);
    if (problem) showProblem(id, ...problem);
    return !problem;
  });
}

function problemOf(card) {
  const [type, labels, fields] = [typeOf(card), labelsOf(card), fieldsOf(card)];
  if (type === "noul") return card.querySelector(".instructions").value.trim() ? null : ["Write the question."];
  const blank = labels.indexOf("");
  if (blank >= 0) return [`${type === "score" ? "A level" : "An option"} is blank. Write it, or remove it.`, fields[blank]];
  const repeated = type === "choice" ? labels.findIndex((label, index) => labels.indexOf(label) < index) : -1;
  return repeated >= 0 ? [`The option “${labels[repeated]}” is given twice.`, fields[repeated]] : null;
}

export function showProblem(id, message, field) {
  const card = new Map(cardsById()).get(id);
  const note = Object.assign(card.querySelector(".problem"), { textContent: message, hidden: false });
  (field ?? card.querySelector(".instructions")).focus({ preventScroll: true });
  note.scrollIntoView({ block: "center" });
}

export function showAnswers(answers) {
  for (const [id, card] of cardsById()) {
    const { type, noul, probabilities, score, confidence } = answers[id];
    const keys = labelsOf(card).map((label, level) => (type === "score" ? level : label));
    const shares = type === "noul" ? [noul, 1 - noul] : keys.map((key) => probabilities[key]);
    const best = shares.indexOf(Math.max(...shares));
    rowsOf(card).forEach((row, index) => paint(row, percent(shares[index]), index === best));
    const notes = [type === "score" && `score ${score.toFixed(2)}`, type !== "noul" && `confidence ${confidence.toFixed(2)}`];
    card.querySelector("output").textContent = notes.filter(Boolean).join(" · ");
  }
}

export function clearAnswers() {
  for (const row of list.querySelectorAll(".option")) paint(row, "", false);
  for (const output of list.querySelectorAll("output")) output.textContent = "";
  for (const note of list.querySelectorAll(".problem")) note.hidden = true;
}

function paint(row, share, best) {
  row.querySelector(".bar").style.setProperty("--share", share);
  row.querySelector(".share").textContent = share;
  row.classList.toggle("best", best);
}
