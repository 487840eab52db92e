"""What a page shows."""


def names(page, where):
    return page.locator(f"#{where} .name").all_inner_texts()


def selected(page):
    return page.locator("#details h2").inner_text()


def marks(page, where):
    return page.locator(f"#{where} mark").all_inner_texts()


def pick(page, name, where="spans"):
    page.locator(f"#{where} .row .name").get_by_text(name, exact=True).first.click()


def search(page, text):
    """Waits for the end of a search that is long enough to go on in slices."""
    page.fill("#search", text)
    page.wait_for_selector("body[aria-busy=false]")


def follow(page, fragment):
    """Opens the page anew at another address."""
    address = page.url.partition("#")[0]
    page.goto("about:blank")
    page.goto(f"{address}#{fragment}")


def section(page, title):
    return page.locator("#details section", has=page.get_by_role("heading", name=title, exact=True))
