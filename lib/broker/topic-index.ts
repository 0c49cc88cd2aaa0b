class TopicNode<T> {
  readonly children = new Map<string, TopicNode<T>>();
  readonly values = new Set<T>();
}

const wordsOf = (key: string): string[] => (key === '' ? [] : key.split('.'));

/** Topic patterns in a trie, so that a match costs the same however many patterns there are. */
export class TopicIndex<T> {
  private readonly root = new TopicNode<T>();

  add(pattern: string, value: T): void {
    let node = this.root;
    for (const word of wordsOf(pattern)) {
      let child = node.children.get(word);
      if (!child) node.children.set(word, (child = new TopicNode()));
      node = child;
    }
    node.values.add(value);
  }

  remove(pattern: string, value: T): void {
    const prune = (node: TopicNode<T>, [word, ...rest]: string[]): boolean => {
      if (word === undefined) node.values.delete(value);
      else {
        const child = node.children.get(word);
        if (child && prune(child, rest)) node.children.delete(word);
      }
      return node.values.size === 0 && node.children.size === 0;
    };
    prune(this.root, wordsOf(pattern));
  }

  /** Every value whose pattern matches the key, once. */
  match(routingKey: string): Set<T> {
    const words = wordsOf(routingKey);
    const found = new Set<T>();
    // The earliest word that each `#` has been entered at; without it, several of them take exponential time.
    let entered: Map<TopicNode<T>, number> | undefined;

    const visit = (node: TopicNode<T>, position: number): void => {
      const many = node.children.get('#');
      if (many) {
        entered ??= new Map();
        const covered = entered.get(many) ?? words.length + 1;
        entered.set(many, Math.min(position, covered));
        for (let next = position; next < covered; next++) visit(many, next);
      }
      const word = words[position];
      if (word === undefined) return node.values.forEach((value) => found.add(value));
      const exact = word === '*' || word === '#' ? undefined : node.children.get(word);
      if (exact) visit(exact, position + 1);
      const one = node.children.get('*');
      if (one) visit(one, position + 1);
    };

    visit(this.root, 0);
    return found;
  }
}
