const FREE_PLAN = { max: 2, per: '1s' };
const PAID_PLAN = { max: 50, per: '1s' };
const PAYING_TENANTS = new Set(['bigshop']);

/** Each endpoint has a key of its own. The key includes the tenant, so that the plan can be found from the key alone. */
export const keyOf = (tenant: string, endpoint: string) => `${tenant}/${endpoint}`;

export function rateLimitOf(key: string) {
  const tenant = key.slice(0, key.lastIndexOf('/'));
  return PAYING_TENANTS.has(tenant) ? PAID_PLAN : FREE_PLAN;
}
