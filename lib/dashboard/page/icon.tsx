const PATHS = {
  logo: 'M5 19v-7a7 7 0 0 1 14 0v7M10 19v-6a2 2 0 0 1 4 0v6',
  overview: 'M3 12h4l3-7 4 14 3-7h4',
  topology: 'M3 9h5v6H3zM16 3h5v6h-5zM16 15h5v6h-5zM8 12h4M16 6h-4v12h4',
  letter: 'M3 6h18v13H3zM3 7l9 7 9-7',
  alert: 'M12 4 2.5 20h19zM12 10v4M12 17v.1',
  check: 'm5 12.5 4.5 4.5L19 7.5',
  search: 'M4 11a7 7 0 1 0 14 0 7 7 0 0 0-14 0M16 16l5 5',
  refresh: 'M20 12a8 8 0 1 1-2.5-5.8L20 8.5M20 3.5v5h-5',
  replay: 'M9 5 4 10l5 5M4 10h11a5 5 0 0 1 0 10h-4',
  discard: 'M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13',
  edit: 'M4 20l1-5L16 4l4 4L9 19zM13.5 6.5l4 4',
  link: 'M9 15l6-6M11 6.5l1.5-1.5a4.5 4.5 0 0 1 6.5 6.5L17.5 13M13 17.5 11.5 19A4.5 4.5 0 0 1 5 12.5L6.5 11',
  filter: 'M4 7h16M7 12h10M10 17h4',
  next: 'm9 5 7 7-7 7',
  previous: 'm15 5-7 7 7 7',
  theme: 'M20 14.5A8.5 8.5 0 1 1 9.5 4a7 7 0 0 0 10.5 10.5',
  info: 'M3 12a9 9 0 1 0 18 0 9 9 0 0 0-18 0M12 11v5M12 8v.1',
};

export type IconName = keyof typeof PATHS;

export const Icon = ({ name }: { name: IconName }) => (
  <svg class="icon" viewBox="0 0 24 24" aria-hidden="true">
    <path d={PATHS[name]} />
  </svg>
);
