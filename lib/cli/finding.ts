/** Something that `warren doctor` reports. */
export interface Finding {
  check:
    | 'policy'
    | 'unclaimed-binding'
    | 'no-consumer'
    | 'no-relay'
    | 'classic-in-cluster'
    | 'delivery-limit'
    | 'limit'
    | 'old-format';
  /** The name of the queue, policy, namespace or limit. */
  subject: string;
  problem: string;
  cure: string;
}
