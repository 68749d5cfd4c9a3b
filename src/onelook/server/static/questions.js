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
  card.querySelector(".top .remove").addEventListener("click", () => remove(card, ".instructions"));
  card.querySelector(".add").addEventListener("click", () => {
    card.querySelector(".options").appendChild(optionRow("")).querySelector("input").focus();
    edited();
  });
  list.append(card);
  edited();
  return card;
}

function optionRow(label) {
  const row = copyOf("option");
  row.querySelector("input").value = label;
  row.querySelector(".remove").addEventListener("click", () => remove(row, "input"));
  return row;
}

function verdictRow(label) {
  const row = optionRow(label);
  row.querySelector("input").readOnly = true;
  row.querySelector(".remove").disabled = true;
  return row;
}

// The keyboard's focus moves to a neighbour, so that it is not lost with the element.
function remove(element, field) {
  (element.nextElementSibling ?? element.previousElementSibling).querySelector(field).focus();
  element.remove();
  edited();
}

// Show the parts that a card's type has, and tell the browser what must be filled in.
function arrange(card) {
  const type = typeOf(card);
  const rows = [...card.querySelector(".options").children];
  card.querySelector(".options").hidden = card.querySelector(".add").hidden = type === "noul";
  card.querySelector(".verdicts").hidden = type !== "noul";
  card.querySelector(".add").textContent = type === "score" ? "+ level" : "+ option";
  card.querySelector(".instructions").required = type === "noul";
  card.querySelector(".top .remove").disabled = list.children.length === 1;
  const seen = new Set();
  for (const row of rows) {
    const input = row.querySelector("input");
    const repeated = type === "choice" && input.value && seen.has(input.value);
    seen.add(input.value);
    input.disabled = type === "noul";
    input.setCustomValidity(repeated ? "This option is given twice." : "");
    row.querySelector(".remove").disabled = rows.length === 1;
  }
}

list.addEventListener("input", () => [...list.children].forEach(arrange));

const labelsOf = (card) => rowsOf(card).map((row) => row.querySelector("input").value);
const cardsById = () => [...list.children].map((card, index) => [`q${index + 1}`, card]);

// A choice's options go in a Map: an object would reorder names that look like numbers.
export function readQuestions() {
  return new Map(
    cardsById().map(([id, card]) => {
      const question = { type: typeOf(card) };
      const instructions = card.querySelector(".instructions").value;
      if (instructions) question.instructions = instructions;
      if (question.type === "choice") question.criteria = new Map(labelsOf(card).map((label) => [label, null]));
      if (question.type === "score") question.criteria = labelsOf(card);
      return [id, question];
    }),
  );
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
}

function paint(row, share, best) {
  row.querySelector(".bar").style.setProperty("--share", share);
  row.querySelector(".share").textContent = share;
  row.classList.toggle("best", best);
}
