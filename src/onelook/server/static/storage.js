// The questions outlive a reload in the tab's sessionStorage. Screenshots, text states and keys are never stored.
// A browser may forbid or limit storage, and the page then works without it.

const KEY = "onelook-questions";

export function keepQuestions(drafts) {
  try {
    sessionStorage.setItem(KEY, JSON.stringify(drafts));
  } catch {}
}

export function keptQuestions() {
  try {
    return JSON.parse(sessionStorage.getItem(KEY));
  } catch {
    return null;
  }
}
