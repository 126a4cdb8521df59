// Shows each line's value at the step under the pointer. The page is complete without it.
for (const figure of document.querySelectorAll("figure")) {
  const svg = figure.querySelector("svg");
  const cursor = svg.querySelector(".cursor");
  const readout = figure.querySelector("output");
  const lines = [...svg.querySelectorAll("[data-readings]")]
    .map((line) => ({ label: line.dataset.label, readings: JSON.parse(line.dataset.readings) }))
    .filter((line) => line.readings.length);
  svg.addEventListener("pointermove", (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const nearest = (readings) => readings.reduce((a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a));
    const found = lines.map((line) => nearest(line.readings));
    cursor.setAttribute("transform", `translate(${nearest(found)[0]})`);
    readout.textContent = found
      .map(([, step, value], index) => `${lines.length > 1 ? lines[index].label + ", " : ""}step ${step}: ${value}`)
      .join("\n");
  });
}
document.documentElement.dataset.ready = "true";
