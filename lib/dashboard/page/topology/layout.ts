// Lays the diagram out as trees that grow to the right. An edge that no tree holds is drawn across them.
import type { Diagram, DiagramEdge, DiagramNode } from '../../../admin/queues/diagram.js';

export const NODE_WIDTH = 212;
const [COLUMN, LABEL_WIDTH, LINE, GAP, PADDING, LOWEST] = [412, 138, 22, 14, 24, 52];
const MOST_LABELS = 8;

export interface PlacedNode extends DiagramNode {
  x: number;
  y: number;
  height: number;
}

export interface PlacedEdge extends DiagramEdge {
  path: string;
  /** Where it enters its node. */
  x: number;
  y: number;
}

/** Each binding has a line of its own, up to a limit for one pair of nodes. */
function edgesInto(edges: DiagramEdge[]): DiagramEdge[] {
  return [...new Set(edges.map(({ from }) => from))].flatMap((from) => {
    const own = edges.filter((edge) => edge.from === from);
    const [shown, rest] = [own.slice(0, MOST_LABELS), own.slice(MOST_LABELS)];
    const all = rest.flatMap(({ labels }) => labels);
    return rest[0] ? [...shown, { ...rest[0], labels: [`${rest.length} more`, ...all] }] : shown;
  });
}

export function layOut({ nodes, edges }: Diagram) {
  const entries = new Map(
    nodes.map((node) => {
      const incoming = edgesInto(edges.filter(({ to }) => to === node.id));
      // Many queues may share one place for failures, which then has one entrance.
      const lines =
        incoming.filter(({ kind }) => kind === 'binding').length +
        Number(incoming.some(({ kind }) => kind !== 'binding'));
      const placed: PlacedNode = { ...node, x: 0, y: 0, height: Math.max(LOWEST, lines * LINE + 12) };
      return [node.id, { node: placed, incoming, lines }];
    }),
  );
  const unplaced = new Map(entries);
  const bottoms: number[] = [];
  let top = PADDING;

  const place = (node: PlacedNode, column: number): void => {
    const children = edges
      .filter(({ from }) => from === node.id)
      .sort((one, other) => Number(one.kind === 'fallback') - Number(other.kind === 'fallback'))
      .flatMap(({ to }) => {
        const child = unplaced.get(to);
        return unplaced.delete(to) && child ? [child.node] : [];
      });
    const start = top;
    for (const child of children) place(child, column + 1);
    const [first, last] = [children[0], children.at(-1)];
    const middle = first && last ? (first.y + last.y + last.height) / 2 : 0;
    node.x = PADDING + column * COLUMN;
    node.y = Math.max(start, middle - node.height / 2, bottoms[column] ?? 0);
    bottoms[column] = node.y + node.height + GAP;
    top = Math.max(top, node.y + node.height + GAP) + (children.length > 0 ? GAP : 0);
  };
  const firstQueueColumn = Number(nodes.some(({ kind }) => kind === 'exchange'));
  const roots = [...entries.values()].filter(({ incoming }) => incoming.length === 0);
  // What is left after the roots lies on a circle.
  for (const { node } of [...roots, ...entries.values()])
    if (unplaced.delete(node.id)) place(node, node.kind === 'exchange' ? 0 : firstQueueColumn);

  const placedEdges = [...entries.values()].flatMap(({ node, incoming, lines }) => {
    const bindings = incoming.filter(({ kind }) => kind === 'binding');
    return incoming.map((edge): PlacedEdge => {
      const from = entries.get(edge.from)?.node ?? node;
      const line = edge.kind === 'binding' ? bindings.indexOf(edge) : bindings.length;
      const y = node.y + node.height / 2 + (line - (lines - 1) / 2) * LINE;
      const [startX, startY, bend] = [from.x + NODE_WIDTH, from.y + from.height / 2, node.x - LABEL_WIDTH];
      const path = `M${startX} ${startY}C${startX + 36} ${startY} ${bend - 36} ${y} ${bend} ${y}H${node.x}m-6 -4 6 4-6 4`;
      return { ...edge, path, x: node.x, y };
    });
  });
  const placed = Array.from(entries.values(), ({ node }) => node);
  return {
    nodes: placed,
    edges: placedEdges,
    width: Math.max(0, ...placed.map(({ x }) => x)) + NODE_WIDTH + PADDING,
    height: Math.max(0, ...placed.map(({ y, height }) => y + height)) + PADDING,
  };
}
