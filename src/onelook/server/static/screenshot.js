// From a file that the user gave to the screenshot that is shown and sent.

const MOST_BYTES = 256 * 2 ** 20; // the server's MAX_IMAGE_BYTES

// Resolves to a copy in memory. A picked file is only a reference to the disk, where it may change before it is sent.
export async function readScreenshot(file) {
  if (file.size > MOST_BYTES) throw new Error(`${file.name} is too large to be a screenshot.`);
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error(`${file.name} could not be read.`);
  });
  if (!bytes.byteLength) throw new Error(`${file.name} is empty.`);
  const copy = new File([bytes], uniqueName(file.name, bytes));
  if (!(await isImage(copy))) throw new Error(`${file.name} is not an image that can be read. Use a PNG, JPEG or WebP.`);
  return copy;
}

function isImage(file) {
  const image = Object.assign(new Image(), { src: URL.createObjectURL(file) });
  return new Promise((resolve) => {
    image.onload = () => resolve(true);
    image.onerror = () => resolve(false);
  }).finally(() => URL.revokeObjectURL(image.src));
}

// The copied code reads the screenshot by this name, so it needs no quoting in a shell and differs with the content:
// every pasted picture arrives as "image.png". The hash is FNV-1a, since crypto.subtle needs HTTPS.
function uniqueName(name, bytes) {
  const [, stem, extension] = /^(\w[\w.-]{0,40})\.(png|jpe?g|webp|gif|bmp)$/i.exec(name) ?? [, "screenshot", "png"];
  const hash = new Uint8Array(bytes).reduce((sum, byte) => Math.imul(sum ^ byte, 0x01000193), 0x811c9dc5) >>> 0;
  return `${stem}-${hash.toString(16).padStart(8, "0")}.${extension}`;
}
