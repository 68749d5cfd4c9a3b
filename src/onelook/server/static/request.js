// One request, three ways: sent by the page, as curl, and as Python.
// A request is { image: File } or { text: string }, with { questions: Map }.

const REFERENCE = "<image:screenshot>";
const BASE = new URL(".", location).href;
const ENDPOINT = `${BASE}v1/systemone`;

// A name that needs no quoting in a shell or in curl's -F.
export const fileName = (image) => (/^\w[\w.-]*$/.test(image.name) ? image.name : "screenshot.png");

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
    ? `-F 'request=<-;type=application/json' -F screenshot=@${fileName(request.image)}`
    : "-H 'Content-Type: application/json' --data-binary @-";
  const key = needsKey ? ['-H "Authorization: Bearer $ONELOOK_API_KEY"'] : [];
  return `${[`curl -gsS ${ENDPOINT}`, ...key, content].join(" \\\n  ")} <<'JSON'\n${body(request)}\nJSON\n`;
}

export function python({ image, text, questions }, needsKey) {
  const imports = [needsKey && "import os", image && "from pathlib import Path"].filter(Boolean);
  return `${[...imports, `from typesafe_sdk import ${image ? "Image, " : ""}TypeSafeClient`].join("\n")}

client = TypeSafeClient(
    base_url=${literal(BASE.slice(0, -1))}, api_key=${needsKey ? 'os.environ["ONELOOK_API_KEY"]' : '"unused"'}, timeout=120
)
response = client.system_one(
    state=${image ? `Image(Path(${literal(fileName(image))}))` : literal(text)},
    questions={
        ${members(questions, "None").join(",\n        ")},
    },
)
print(response.answers)
`;
}

// Resolves to the server's response, or rejects with an Error that has a readable message and the HTTP status.
export async function send(request, key, signal) {
  const headers = new Headers(key ? { Authorization: `Bearer ${key}` } : {});
  let content = body(request);
  if (request.image) {
    const form = new FormData();
    form.append("request", content);
    form.append("screenshot", request.image, fileName(request.image));
    content = form;
  } else {
    headers.set("Content-Type", "application/json");
  }
  const response = await fetch(ENDPOINT, { method: "POST", headers, body: content, signal }).catch(() => {
    throw new Error("The server did not answer. Is onelook serve still running?");
  });
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(`Error ${response.status}: ${explain(detail) ?? response.statusText}`), { status: response.status });
}

function explain(detail) {
  if (!Array.isArray(detail)) return detail?.message;
  return detail.map(({ loc, msg }) => [loc.slice(1).join("."), msg].filter(Boolean).join(": ")).join("; ");
}
