// Light or dark: the system's choice, until the reader makes one.

const THEME_KEY = "eventbus-theme";

// A sandboxed frame, as in a notebook, has no storage, and some browsers have it switched off.
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  withStorage((storage) => storage.setItem(THEME_KEY, dataset.theme));
}

const savedTheme = withStorage((storage) => storage.getItem(THEME_KEY));
if (savedTheme === "light" || savedTheme === "dark") document.documentElement.dataset.theme = savedTheme;
