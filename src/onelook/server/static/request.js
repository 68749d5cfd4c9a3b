// One request, three ways: sent by the page, as curl, and as Python.
// A request is { image: File } or { text: string }, with { questions: Map }. The file's name needs no quoting.

const REFERENCE = "<image:screenshot>";
const BASE = new URL(".", location).href;
const ENDPOINT = `${BASE}v1/systemone`;

// JSON, or a Python literal when `nothing` is "None". Unlike JSON.stringify, it writes a Map, in order.
function literal(value, nothing = "null") {
  if (value === null) return nothing;
  if (typeof value === "string") return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map((item) => literal(item, nothing)).join(", ")}]`;
  return `{${members(value, nothing).join(", ")}}`;
}

function members(value, nothing) {
  const entries = value instanceof Map ? [...value] : Object.entries(value);
  return entries.map(([key, item]) => `${literal(key)}: ${literal(item, nothing)}`);
}

function body({ image, text, questions }) {
  const state = image ? { state: REFERENCE, assets: { [REFERENCE]: { type: "image", part: "screenshot" } } } : { state: text };
  return `{
  ${members({ model: "onelook", ...state }).join(",\n  ")},
  "questions": {
    ${members(questions).join(",\n    ")}
  }
}`;
}

export function curl(request, needsKey) {
  const content = request.image
    ? `-F 'request=<-;type=application/json' -F screenshot=@${request.image.name}`
    : "-H 'Content-Type: application/json' --data-binary @-";
  const key = needsKey ? ['-H "Authorization: Bearer $ONELOOK_API_KEY"'] : [];
  return `${[`curl -gsS ${ENDPOINT}`, ...key, content].join(" \\\n  ")} <<'JSON'\n${body(request)}\nJSON\n`;
}

export function python({ image, text, questions }, needsKey) {
  const imports = [needsKey && "import os", image && "from pathlib import Path"].filter(Boolean);
  return `# pip install typesafe-sdk
${[...imports, `from typesafe_sdk import ${image ? "Image, " : ""}TypeSafeClient`].join("\n")}

client = TypeSafeClient(
    base_url=${literal(BASE.slice(0, -1))}, api_key=${needsKey ? 'os.environ["ONELOOK_API_KEY"]' : '"unused"'}, timeout=120
)
response = client.system_one(
    state=${image ? `Image(Path(${literal(image.name)}))` : literal(text)},
    questions={
        ${members(questions, "None").join(",\n        ")},
    },
)
print(response.answers)
`;
}

// Resolves to the server's response, or rejects with an Error in plain words. The error's `question` is the id of the
// question at fault, if one is, and `needsKey` says that the API key is.
export async function send(request, key, signal) {
  if (/[^ -~]/.test(key)) throw failure("An API key has only Latin letters, digits and punctuation. Check how it was typed.", { needsKey: true });
  const headers = new Headers(key ? { Authorization: `Bearer ${key}` } : {});
  let content = body(request);
  if (request.image) {
    const form = new FormData();
    form.append("request", content);
    form.append("screenshot", request.image);
    content = form;
  } else {
    headers.set("Content-Type", "application/json");
  }
  const response = await fetch(ENDPOINT, { method: "POST", headers, body: content, signal }).catch(() => {
    throw new Error("The server did not answer. Is onelook serve still running?");
  });
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({}));
  throw explain(response, detail, request, key);
}

const failure = (message, facts) => Object.assign(new Error(message), facts);
const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1).replace(/[.?!]?$/, (end) => end || ".");

function explain({ status, statusText }, detail, { image }, key) {
  if (status === 401) return failure(key ? "The server refused this API key." : "Enter the server's API key.", { needsKey: true });
  if (status === 413) {
    const what = image ? `The screenshot (${(image.size / 1e6).toFixed(1)} MB)` : "The text";
    return failure(`${what} is larger than this server accepts. Use a smaller one, or start the server with a larger --max-body-size.`);
  }
  if (!Array.isArray(detail)) return failure(`${sentence(detail?.message ?? `the server failed: ${statusText}`)} (Status ${status})`);
  const [{ loc, msg }] = detail;
  return failure(sentence(msg), { question: loc[1] === "questions" ? loc[2] : undefined });
}
