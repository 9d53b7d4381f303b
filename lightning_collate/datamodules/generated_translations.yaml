# The words of the generated pairs. A change here needs a higher SAMPLE_VERSION.

# Nouns: English, French, and whether it is feminine.
beings:
  - [cat, chat, false]
  - [dog, chien, false]
  - [boy, garçon, false]
  - [girl, fille, true]
  - [cow, vache, true]
  - [turtle, tortue, true]
  - [elephant, éléphant, false]
  - [bee, abeille, true]
things:
  - [book, livre, false]
  - [bicycle, vélo, false]
  - [key, clé, true]
  - [house, maison, true]
  - [car, voiture, true]
  - [apple, pomme, true]
  - [tree, arbre, false]
  - [ladder, échelle, true]

# Adjectives: English, masculine, feminine, and whether it comes before its noun.
qualities:
  - [small, petit, petite, true]
  - [big, grand, grande, true]
  - [pretty, joli, jolie, true]
moods:
  - [tired, fatigué, fatiguée, false]
  - [sad, triste, triste, false]
  - [clever, intelligent, intelligente, false]
colours:
  - [red, rouge, rouge, false]
  - [green, vert, verte, false]
  - [black, noir, noire, false]
  - [white, blanc, blanche, false]

# Verbs: English, and the forms for je, il, nous and ils.
transitive:
  - [see, [vois, voit, voyons, voient]]
  - [like, [aime, aime, aimons, aiment]]
  - [find, [trouve, trouve, trouvons, trouvent]]
  - [draw, [dessine, dessine, dessinons, dessinent]]
  - [want, [veux, veut, voulons, veulent]]
intransitive:
  - [sleep, [dors, dort, dormons, dorment]]
  - [sing, [chante, chante, chantons, chantent]]
  - [wait, [attends, attend, attendons, attendent]]
  - [play, [joue, joue, jouons, jouent]]

# Phrases: English, French, and which form of a verb follows.
pronouns:
  - [I, je, 0]
  - [he, il, 1]
  - [she, elle, 1]
  - [we, nous, 2]
  - [they, ils, 3]
places:
  - [in the garden, dans le jardin, 1]
  - [near the river, près de la rivière, 1]
  - [behind the school, derrière l'école, 1]
  - [at the beach, à la plage, 1]
