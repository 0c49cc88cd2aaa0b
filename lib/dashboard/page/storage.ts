// Shared by all tabs. Where the browser refuses storage, values last as long as the page.
const fallback = new Map<string, string>();

export function load(key: string): string | undefined {
  try {
    return localStorage.getItem(`warren:${key}`) ?? fallback.get(key);
  } catch {
    return fallback.get(key);
  }
}

export function save(key: string, value: string): void {
  try {
    localStorage.setItem(`warren:${key}`, value);
  } catch {
    fallback.set(key, value);
  }
}
