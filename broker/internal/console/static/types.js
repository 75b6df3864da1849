// The answers of the admin API, as far as the console reads them. Null is a figure that the server does not know.

/**
 * @typedef {{region: string, role: string, anonymous: boolean, superuser: boolean, tenants: string[]}} Caller
 * @typedef {{msgRateIn: number, msgRateOut: number, msgThroughputIn: number, msgThroughputOut: number}} Rates
 * @typedef {{backlogMessages: number | null, backlogBytes: number | null, oldestAgeMillis: number | null}} Unsent
 * @typedef {Unsent & Rates & {incomingBacklog: number | null, waiting?: string, missing?: string}} Lag
 */

/**
 * @typedef {Lag & {name: string, state: "local" | "up" | "down", retired: boolean, roundTripMillis: number,
 *   topics: number, http?: string, onlyHere?: Unsent, subscriptionsOnlyHere?: number, backlogOnlyHere?: number,
 *   receiptsWaiting?: number}} Region
 * @typedef {{from: string, to: string, up: boolean, roundTripMillis: number}} FarLink
 * @typedef {{name: string, address: string, rack: string, broker: boolean, bookie: boolean, alive: boolean,
 *   draining: boolean, bundles: number, ledgers: number,
 *   load: {topics: number, rate: number, cpu: number, memory: number, overloaded?: boolean}}} Member
 * @typedef {{namespace: string, home: string, why?: string,
 *   last?: {from: string, to: string, stage: string, time: string}}} Failover
 * @typedef {{healthy: boolean, problems: string[], regions: Region[], farLinks: FarLink[], nodes: Member[],
 *   failovers?: Failover[], ledgersUnknown?: boolean, notices?: string[]}} Status
 */

/**
 * @typedef {Rates & {topics: number, producerCount: number, consumerCount: number, subscriptionCount: number,
 *   backlog: number, replicationBacklog: number, storageSize: number}} Load
 * @typedef {Load & {topic: string, node?: string, matches?: string[]}} TopicLoad
 * @typedef {{topics: TopicLoad[], total: Load, partial: boolean}} TopicList
 * @typedef {Load & {namespace: string, servedHere: boolean, replication?: string[]}} NamespaceLoad
 */

/**
 * @typedef {{address: string, clientVersion: string, connectedSince: string}} Client
 * @typedef {{msgRateOut: number, unackedMessages: number, lastAckedTimestamp: number}} Delivery
 * @typedef {Client & Delivery & {consumerName: string, availablePermits: number,
 *   blockedConsumerOnUnackedMsgs: boolean}} Consumer
 * @typedef {Delivery & {type: string, isDurable: boolean, isReplicated: boolean, msgBacklog: number, msgDelayed: number,
 *   msgRateRedeliver: number, blockedSubscriptionOnUnackedMsgs: boolean, consumers: Consumer[],
 *   ackSync?: Record<string, {missingBacklog: number}>}} Subscription
 * @typedef {Rates & {storageSize: number, backlogSize: number, lastPublishTimeStamp: number, onlyHere: Unsent,
 *   subscriptionsOnlyHere: number, backlogOnlyHere: number,
 *   publishers: (Client & {producerName: string, accessMode: string, msgRateIn: number, msgThroughputIn: number})[],
 *   subscriptions: Record<string, Subscription>,
 *   replication: Record<string, Lag & {connected: boolean, replicationBacklog: number}>}} Stats
 */

/**
 * @typedef {{index: number, key?: string, properties: Record<string, string>, eventTime?: string, null?: boolean,
 *   size: number, truncated?: boolean, payload?: string, payloadBase64?: string}} Message
 * @typedef {{id: string, producer: string, publishTime: string, deliverAt?: string, replicatedFrom?: string,
 *   encrypted?: boolean, chunked?: boolean, count: number, messages: Message[]}} Entry
 */

/**
 * @typedef {{level: string, value: unknown}} LevelValue
 * @typedef {LevelValue & {name: string, overrides: LevelValue[]}} Policy
 * @typedef {{time: string, region: string, changedBy: string, global: boolean, policies: Record<string, unknown>}} Change
 * @typedef {{value?: string, region?: string, time?: string}} Version
 * @typedef {{kind: string, subject: string, field?: string, lost?: Version, kept?: Version, reason: string,
 *   foundAt?: string}} Conflict
 * @typedef {{id: number, state: string, members: string[], writeQuorum: number, ackQuorum: number, entries: number,
 *   bytes: number, underReplicated: boolean, component?: string, topic?: string, cursor?: string, compactedTo?: string}} Ledger
 * @typedef {[first: number, last: number][]} Ranges
 * @typedef {{node: string, entries: number, missing?: Ranges, damaged?: Ranges, error?: string}} Copy
 */

/**
 * @typedef {Node | string | false | null | undefined} Leaf
 * @typedef {Leaf | ReadonlyArray<Leaf | ReadonlyArray<Leaf>>} Child
 * @typedef {<T>(path: string, query?: Query) => Promise<T>} Get
 * @typedef {Record<string, string | number | undefined>} Query
 * @typedef {{path: string[], query: Record<string, string | undefined>}} Place
 */

/**
 * @typedef {object} Page
 * @property {string} title
 * @property {Child} [trail]
 * @property {Child} [tabs]
 * @property {string} [search] What its search box finds, if it has one.
 * @property {boolean} [still] It is read when asked for, and not again and again.
 * @property {(get: Get) => Promise<Child>} load
 */

export {};
