// Apart from the rest and loaded before the first paint, so that a chosen theme never flashes.
document.documentElement.dataset.theme = localStorage.getItem("aqueue-theme") ?? "";
