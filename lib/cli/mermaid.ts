import { diagramOf, PER_INSTANCE, type DiagramEdge, type DiagramNode } from '../admin/queues/diagram.js';
import { printable } from '../util/errors.js';

/**
 * Mermaid finds Markdown, HTML, links, icons and even its own keywords inside quotes, so all but the plainest
 * characters become entity codes.
 */
const literal = (text: string): string =>
  printable(text).replace(
    /[^\p{L}\p{N}.-]|(?<=www|^\d+)\.|(?<![\p{L}\p{N}])-/giu,
    (character) => `#${character.codePointAt(0)};`,
  );

function nodeLine({ id, kind, name, detail, schedule }: DiagramNode): string {
  if (kind === 'exchange') return `  ${id}{{"${literal(name)}<br>${literal(detail ?? '')}"}}`;
  if (schedule) return `  ${id}(["${literal(name)}<br>${literal(schedule)}"])`;
  return `  ${id}(["${name === PER_INSTANCE ? name : literal(name)}${detail ? `<br>${detail}` : ''}"])`;
}

function edgeLine({ from, to, kind, labels }: DiagramEdge): string {
  // Only a binding's labels are the application's own text.
  const [arrow, lines] = kind === 'binding' ? ['-->', labels.map(literal)] : ['-.->', labels];
  return `  ${from} ${arrow}${lines.length > 0 ? `|"${lines.join('<br>')}"|` : ''} ${to}`;
}

export function toMermaid(...topology: Parameters<typeof diagramOf>): string[] {
  const { nodes, edges } = diagramOf(...topology);
  return ['flowchart LR', ...nodes.map(nodeLine), ...edges.map(edgeLine)];
}
