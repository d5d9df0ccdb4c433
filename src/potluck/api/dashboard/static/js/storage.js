// Versioned records in the browser's storage. One of another version is never read or changed.

const VERSION = 1;
export const PREFIX = "potluck.";

/** The record, null if there is none, or undefined if it isn't ours to read. */
export function read(name) {
  try {
    const record = JSON.parse(localStorage.getItem(PREFIX + name));
    return record === null || record.version === VERSION ? record : undefined;
  } catch {
    return undefined;
  }
}

/** Whether it was kept. If the storage is full, what was there before stays. */
export function write(name, record) {
  if (read(name) === undefined) return false;
  try {
    localStorage.setItem(PREFIX + name, JSON.stringify(stamped(record)));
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

export function stamped(record) {
  return { ...record, version: VERSION };
}
