// Each machine's colour, which it keeps while others come and go.

const HUES = [195, 70, 295, 145, 345, 250, 110, 45];
const hues = new Map();

/** A style, under which `.tinted` elements have the machine's colour as `--tint`. */
export function tint(name) {
  if (!hues.has(name)) {
    const lap = Math.floor(hues.size / HUES.length);
    hues.set(name, HUES[hues.size % HUES.length] + 18 * lap);
  }
  return { "--hue": `${hues.get(name)}` };
}
