// Versioned records in the browser's storage. One of another version is never read or changed.

// The keys are the first word of a record's name. `export` is the file that chats are downloaded as.
const VERSIONS = { turn: 1, settings: 1, theme: 1, export: 1, tab: 1 };
export const PREFIX = "potluck.";

/** The record, null if there is none, or undefined if it isn't ours to read. */
export function read(name) {
  try {
    const record = JSON.parse(storageOf(name).getItem(PREFIX + name));
    return record === null || record.version === versionOf(name) ? record : undefined;
  } catch {
    return undefined;
  }
}

/** Returns whether it was stored. If the storage is full, what was there before stays. */
export function write(name, record) {
  if (read(name) === undefined) return false;
  try {
    storageOf(name).setItem(PREFIX + name, JSON.stringify(versioned(name, record)));
    return true;
  } catch {
    return false;
  }
}

export function remove(name) {
  if (read(name)) localStorage.removeItem(PREFIX + name);
}

export function names() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
    return keys.map((key) => key.slice(PREFIX.length));
  } catch {
    return []; // The browser forbids storage for this site.
  }
}

export function versioned(name, record) {
  return { ...record, version: versionOf(name) };
}

/** Each of the browser's tabs has a `tab` record of its own, which outlasts a reload. */
function storageOf(name) {
  return name === "tab" ? sessionStorage : localStorage;
}

function versionOf(name) {
  return VERSIONS[name.split(".")[0]];
}
