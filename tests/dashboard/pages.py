"""Reading the dashboard's pages without a browser."""

from html.parser import HTMLParser

from tests.harness import until


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.status, self.html = response.status_code, response.text
        self.elements, self._words = [], []
        self.feed(self.html)
        self.text = " ".join(" ".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._words.append(data)

    @property
    def links(self):
        return [found["href"] for tag, found in self.elements if tag == "a"]

    @property
    def posts(self):
        return [found["action"] for _, found in self.elements if found.get("method") == "post"]


async def read(client, address):
    """The page, once its counts have loaded."""

    async def loaded():
        page = Page(await client.get(address))
        return "Counting…" not in page.text and page

    return await until(loaded)


async def crawl(client, start="/"):
    """Every page that links lead to, by address."""
    pages, waiting = {}, [start]
    while waiting:
        address = waiting.pop()
        if address not in pages and not address.startswith("#"):
            pages[address] = await read(client, address)
            waiting += pages[address].links
    return pages
